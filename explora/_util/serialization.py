"""Validation shared by the `from_dict` methods."""

from collections.abc import Iterable, Mapping


def reject_unknown_keys(data: Mapping[str, object], known_keys: Iterable[str]) -> None:
    """Raise `TypeError` if `data` has a key outside `known_keys`.

    Ignoring such a key could load a prompt that differs from the one that was evaluated.
    """
    if unknown_keys := set(data).difference(known_keys):
        raise TypeError(f"unknown keys: {', '.join(sorted(unknown_keys))}")
