"""Reservoir sampling, for streams that do not fit in memory."""

from collections.abc import Iterable
from random import Random


def draw_reservoir_sample[T](items: Iterable[T], sample_size: int) -> list[T]:
    """Return a uniform sample of `items` in one pass (Algorithm R), with a fixed seed.

    If there are at most `sample_size` items, return all of them in their original order.
    """
    sample: list[T] = []
    rng = Random(0)
    for item_index, item in enumerate(items):
        if item_index < sample_size:
            sample.append(item)
        elif (sample_index := rng.randrange(item_index + 1)) < sample_size:
            sample[sample_index] = item
    return sample
