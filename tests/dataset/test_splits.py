"""Split assignment for files that are too small for hashing to fill every split."""

import numpy as np
import pytest

from explora.config.loader import load_config
from explora.dataset.sources import SourceFile
from explora.dataset.splits import SplitConstraints, build_dataset
from explora.scoring.statistics import compute_wilson_interval

TASK = {"inputs": ["text"], "answer": "label"}


def build_split_texts(seed, row_count, *overrides):
    config = load_config({"name": "small", "data": {"train": "t.csv"}, "task": TASK}, overrides)
    text = "text,label\n" + "".join(
        f"row {seed} {index},{'ab'[index % 2]}\n" for index in range(row_count)
    )
    dataset = build_dataset({"train": [SourceFile("t.csv", text.encode())]}, config)
    return {name: {row.text for row in rows} for name, rows in dataset.splits.items()}


@pytest.mark.parametrize("has_incumbent", [False, True])
def test_thirty_rows_suffice_and_selection_rows_never_move_to_the_test_split(
    tmp_path, has_incumbent
):
    (incumbent_path := tmp_path / "incumbent.txt").write_text("Which? <<text>>")
    overrides = [f"search.incumbent={incumbent_path}"] * has_incumbent
    for seed in range(25):
        selection_texts = set()
        for row_count in (30, 34, 40, 50, 65, 90):
            current_splits = build_split_texts(seed, row_count, *overrides)
            assert (
                sum(map(len, current_splits.values()))
                == len(set().union(*current_splits.values()))
                == row_count
            )
            assert len(current_splits["test"]) >= 10 and len(current_splits["candidates"]) >= 5
            assert selection_texts.isdisjoint(current_splits["test"])
            selection_texts |= (
                current_splits["candidates"] | current_splits["validation"] | current_splits["gate"]
            )


def test_rows_quoted_in_the_incumbent_are_never_held_out(tmp_path):
    (incumbent_path := tmp_path / "incumbent.txt").write_text("Which? <<text>>")
    before = build_split_texts(0, 60, f"search.incumbent={incumbent_path}")
    exemplars = {min(before[split]) for split in ("validation", "gate", "test")}
    incumbent_path.write_text(
        "".join(f'Q: "{text.upper()}" -> a\n' for text in exemplars) + "Q: <<text>>"
    )
    after = build_split_texts(0, 60, f"search.incumbent={incumbent_path}")
    assert exemplars <= after["candidates"] and len(after["test"]) >= 10


def test_groups_stay_intact_and_splits_are_stable_after_publishing_exemplars():
    config = load_config({"name": "s", "data": {"train": "t.csv", "group": "who"}, "task": TASK})
    for seed in range(30):
        # A group's name occurs in upper and lower case.
        rows = (
            f"row {seed} {index},{'ab'[index % 2]},{'Gg'[index % 2]}{seed} {index // 2}\n"
            for index in range(40)
        )
        sources = {"train": [SourceFile("t.csv", ("text,label,who\n" + "".join(rows)).encode())]}
        dataset = build_dataset(sources, config)
        held_out_groups = {row.group for row in (*dataset.splits["gate"], *dataset.splits["test"])}
        assert held_out_groups.isdisjoint(row.group for row in dataset.retrieval_pool)
        exemplars = {row.key: row.id for row in dataset.splits["candidates"][-3:]}
        assert build_dataset(sources, config, SplitConstraints(exemplars)).splits == dataset.splits


def test_confidence_interval_has_nominal_coverage_on_small_test_splits():
    rng = np.random.default_rng(0)
    sizes = [len(build_split_texts(seed, 30 + seed)["test"]) for seed in range(20)]
    covered = []
    for size, true_accuracy in zip(
        rng.choice(sizes, 4000), rng.uniform(0.05, 0.95, 4000), strict=True
    ):
        low, high = compute_wilson_interval(
            (rng.random(size) < true_accuracy).astype(float).tolist()
        )
        covered.append(low <= true_accuracy <= high)
    assert np.mean(covered) > 0.94
