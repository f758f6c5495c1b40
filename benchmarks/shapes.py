"""Replay the structure bandit on recorded outcomes of static and retrieval prompts.

    python benchmarks/shapes.py DIRECTORY

Each `.npz` file has `retrieved` and `shots`, indexed by arm, and `correct`, indexed [arm, example].
Regret is the best arm's accuracy minus the chosen arm's, in points, over all examples.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explora.optimizers.auto.search_space import RANDOM_SUBSET_STD
from explora.search.structure_bandit import Arm, StructureBandit

ROUND_COUNT = 13
INSTRUCTION_COST = 2  # in shots, because the tables have no token counts


def load_arms(path: Path, max_shots: int) -> tuple[list[Arm], NDArray[Any]]:
    """Return the arms that have at most `max_shots`, and their rows of `correct`."""
    with np.load(path) as table:
        mask = table["shots"] <= max_shots
        arms = [
            Arm("nearest", int(shots), shots + INSTRUCTION_COST)
            if is_retrieval
            else Arm("fixed", int(shots), shots + INSTRUCTION_COST, residual_std=RANDOM_SUBSET_STD)
            for is_retrieval, shots in zip(
                table["retrieved"][mask], table["shots"][mask], strict=True
            )
        ]
        return arms, table["correct"][mask]


def replay_bandit(arms: list[Arm], scores: NDArray[Any], budget: int, seed: int) -> tuple[int, int]:
    """Return the index of the chosen arm, and the number of calls that the bandit made."""
    example_order = np.random.default_rng(seed).permutation(scores.shape[1])
    bandit = StructureBandit(arms, len(example_order), seed)
    call_count = 0
    for remaining_rounds in range(ROUND_COUNT, 0, -1):
        if not (pairs := bandit.ask(math.ceil((budget - call_count) / remaining_rounds))):
            break
        call_count += len(pairs)
        for arm_index, example_index in pairs:
            score = float(scores[arm_index, example_order[example_index]])
            bandit.tell(arm_index, example_index, score)
    return bandit.rank_arms()[0], call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--budget", type=int, default=400)
    parser.add_argument("--shots", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=30)
    arguments = parser.parse_args()
    regrets_by_table = []
    print("table | best arm | regret | shots | calls")
    for path in sorted(arguments.directory.glob("*.npz")):
        arms, scores = load_arms(path, arguments.shots)
        accuracies = 100 * scores.mean(axis=1)
        replays = [
            replay_bandit(arms, scores, arguments.budget, seed) for seed in range(arguments.seeds)
        ]
        regrets = [accuracies.max() - accuracies[arm_index] for arm_index, _ in replays]
        regrets_by_table.append(regrets)
        mean_shots = np.mean([arms[arm_index].shot_count for arm_index, _ in replays])
        mean_calls = np.mean([call_count for _, call_count in replays])
        print(
            f"{path.stem} | {accuracies.max():.1f} | {np.mean(regrets):.1f} "
            f"| {mean_shots:.0f} | {mean_calls:.0f}"
        )
    regret_by_seed = np.mean(regrets_by_table, axis=0)
    margin = 1.96 * regret_by_seed.std() / math.sqrt(len(regret_by_seed))
    print(f"mean regret {regret_by_seed.mean():.2f} ± {margin:.2f}")


if __name__ == "__main__":
    main()
