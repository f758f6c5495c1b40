"""Compare the accuracy variance due to exemplar order and to exemplar choice, on a real model."""

import argparse
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from explora.config.loader import load_config
from explora.optimizers import OptimizerContext

from speed.common import open_optimizer_context

SUBSET_COUNT = 6
ORDERS_PER_SUBSET = 2

Scores = NDArray[np.float64]


def score_permutations(context: OptimizerContext, example_count: int) -> Scores:
    """Return the scores of random subsets in random orders, indexed [subset, order, example]."""
    rng = np.random.default_rng(0)
    candidates = context.candidates.rows
    examples = context.experiment.validation_examples[:example_count]
    scores = np.empty((SUBSET_COUNT, ORDERS_PER_SUBSET, len(examples)))
    for subset_index in range(SUBSET_COUNT):
        subset = rng.choice(len(candidates), context.search_config.shots, replace=False)
        for order_index in range(ORDERS_PER_SUBSET):
            exemplars = tuple(candidates[index] for index in rng.permutation(subset))
            prompt = context.build_static_prompt(exemplars)
            results = context.evaluate_round([(prompt, example) for example in examples])
            scores[subset_index, order_index] = [1 - result.loss for result in results]
    return scores


def estimate_variance(score_differences: Scores) -> float:
    """Return half the squared difference of two prompts' accuracies, less its sampling variance."""
    sampling_variance = score_differences.var(ddof=1) / len(score_differences)
    return float(score_differences.mean() ** 2 - sampling_variance) / 2


def print_comparison(scores: Scores) -> None:
    """Print the standard deviation and disagreement rate within subsets and between subsets."""
    within_subsets: list[Scores] = []
    between_subsets: list[Scores] = []
    for first, second in combinations(np.ndindex(SUBSET_COUNT, ORDERS_PER_SUBSET), 2):
        is_same_subset = first[0] == second[0]
        differences = within_subsets if is_same_subset else between_subsets
        differences.append(scores[first] - scores[second])
    for title, differences in [
        ("two orders of one subset", within_subsets),
        ("two subsets", between_subsets),
    ]:
        variance = float(np.mean(list(map(estimate_variance, differences))))
        deviation = np.sqrt(max(variance, 0))
        disagreement_rate = np.mean(np.array(differences) != 0)
        print(
            f"{title}: deviation {100 * deviation:.1f} points; "
            f"they disagree on {disagreement_rate:.0%}"
        )
    print((100 * scores.mean(axis=2)).round().tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--test", type=int, default=100, help="examples per prompt")
    arguments = parser.parse_args()
    with open_optimizer_context(load_config(arguments.config, arguments.set)) as context:
        scores = score_permutations(context, arguments.test)
    print_comparison(scores)


if __name__ == "__main__":
    main()
