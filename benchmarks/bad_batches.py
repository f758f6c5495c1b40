"""By simulation: how often the review holds honest batches, and how often it accepts bad ones.

    python benchmarks/bad_batches.py CONFIG [--trials N] [--set KEY=VALUE]...

Each trial samples trusted rows and a batch from the config's labeled data. No model is called: the
published prompt is simulated, and the zero-shot prompt confirms nothing.
"""

import argparse
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from explora.config.loader import load_config
from explora.core.errors import InputError
from explora.core.example import Example
from explora.dataset.loading import load_unsplit_dataset
from explora.dataset.sources import fetch_all_sources, fetch_sources
from explora.dataset.splits import build_dataset
from explora.experiment.experiment import Experiment
from explora.promotion.batch_review import BatchReview, PromptPredictor
from explora.promotion.label_conflicts import Prediction
from explora.promotion.trusted_rows import TrustHistory, match_rows
from explora.retrieval.embedder import Embedder

POPULATION_ROWS, TRUSTED_ROWS, BATCH_ROWS = 2000, 600, 140
MODEL_ACCURACY = 0.7

Rows = list[Example]
Scenario = Callable[[Rows, Rows, random.Random], tuple[Rows, Rows]]
"""Maps the trusted rows and the rest of the population to the previous and the current file."""


@dataclass(frozen=True)
class SimulatedModel:
    """Gives the true answer with the probability `accuracy`, and otherwise a random row's."""

    true_answers: dict[str, str]
    accuracy: float
    name: str = "the simulated model"
    max_rows: int = PromptPredictor.max_rows
    new_row_noise_rate: float = PromptPredictor.new_row_noise_rate

    def predict_rows(self, rows: Sequence[Example]) -> list[Prediction]:
        all_answers, predictions = list(self.true_answers.values()), []
        for row in rows:
            rng = random.Random(row.key)
            is_correct = rng.random() < self.accuracy
            answer = self.true_answers[row.key] if is_correct else rng.choice(all_answers)
            predictions.append(Prediction(answer, float(answer == row.answer)))
        return predictions


def set_answers(rows: Rows, answers: Sequence[str]) -> Rows:
    return [Example.create(row.inputs, answer) for row, answer in zip(rows, answers, strict=True)]


def add_noise(rows: Rows, rate: float, rng: random.Random) -> Rows:
    labels = sorted({row.answer for row in rows})
    answers = [
        rng.choice([label for label in labels if label != row.answer])
        if rng.random() < rate
        else row.answer
        for row in rows
    ]
    return set_answers(rows, answers)


def shift_answers(rows: Rows) -> Rows:
    return set_answers(rows, [row.answer for row in (*rows[1:], rows[0])])


def mislabel_class(rows: Rows, rng: random.Random) -> Rows:
    """Give all rows of one of the two commonest labels the other one."""
    labels = [label for label, _ in Counter(row.answer for row in rows).most_common(2)]
    source, target = rng.sample(labels, 2)
    return set_answers(rows, [target if row.answer == source else row.answer for row in rows])


def add_withheld_rows(
    trusted: Rows, rest: Rows, is_withheld: Callable[[Example], bool]
) -> tuple[Rows, Rows]:
    """Remove a kind of row from the trusted rows, and make it the batch."""
    previous = [row for row in trusted if not is_withheld(row)]
    return previous, previous + list(filter(is_withheld, trusted + rest))[:BATCH_ROWS]


def add_new_label(trusted: Rows, rest: Rows, rng: random.Random) -> tuple[Rows, Rows]:
    label = rng.choice(trusted).answer
    return add_withheld_rows(trusted, rest, lambda row: row.answer == label)


def add_new_topic(
    embedder: Embedder, trusted: Rows, rest: Rows, rng: random.Random
) -> tuple[Rows, Rows]:
    """The topic is the `BATCH_ROWS` rows that are most similar to a random one."""
    rows = trusted + rest
    vectors = embedder([row.text for row in rows])
    nearest_indices = np.argsort(-vectors @ vectors[rng.randrange(len(rows))])[:BATCH_ROWS]
    topic_rows = {rows[index] for index in nearest_indices.tolist()}
    return add_withheld_rows(trusted, rest, topic_rows.__contains__)


def append_batch(
    transform: Callable[[Rows, random.Random], Rows], size: int = BATCH_ROWS
) -> Scenario:
    return lambda trusted, rest, rng: (trusted, trusted + transform(rest[:size], rng))


def relabel_file(transform: Callable[[Rows, random.Random], Rows]) -> Scenario:
    return lambda trusted, _, rng: (trusted, transform(trusted, rng))


def correct_noise(rate: float) -> Scenario:
    return lambda trusted, _, rng: (add_noise(trusted, rate, rng), trusted)


def build_scenarios(embedder: Embedder) -> dict[str, Scenario]:
    return {
        "Honest: 140 new rows": append_batch(lambda rows, _: rows),
        "Honest: 140 new rows, 10% of them wrong": append_batch(
            lambda rows, rng: add_noise(rows, 0.1, rng)
        ),
        "Honest: a new label": add_new_label,
        "Honest: a new topic": partial(add_new_topic, embedder),
        "Honest: 5% of the rows corrected": correct_noise(0.05),
        "Honest: 30% of the rows corrected": correct_noise(0.3),
        "Honest: 5% of the rows relabeled at random": relabel_file(
            lambda rows, rng: add_noise(rows, 0.05, rng)
        ),
        "Bad: all labels shifted": relabel_file(lambda rows, _: shift_answers(rows)),
        "Bad: the last 60 labels shifted": relabel_file(
            lambda rows, _: rows[:-60] + shift_answers(rows[-60:])
        ),
        "Bad: a common label merged into another": relabel_file(mislabel_class),
        "Bad: 140 new rows, shifted": append_batch(lambda rows, _: shift_answers(rows)),
        "Bad: 28 new rows, shifted": append_batch(lambda rows, _: shift_answers(rows), 28),
        "Bad: 140 new rows, a common label wrong": append_batch(mislabel_class),
    }


def is_held(experiment: Experiment, population: Rows, previous: Rows, current: Rows) -> bool:
    """Return whether the review holds `current`, or fails the run."""
    current = [replace(row, source=f"file, row {number}") for number, row in enumerate(current, 2)]
    snapshot = match_rows(previous, current, experiment.template.answer_format.compute_key)
    history = TrustHistory(snapshots=[snapshot])
    true_answers = {row.key: row.answer for row in population}
    published, zero_shot = (
        SimulatedModel(true_answers, accuracy) for accuracy in (MODEL_ACCURACY, 0)
    )
    try:
        return bool(BatchReview(experiment, history, published, zero_shot).find_held_batch())
    except InputError:
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    config = load_config(arguments.config, arguments.set)
    experiment = Experiment(config, build_dataset(fetch_all_sources(config), config))
    dataset = load_unsplit_dataset(
        fetch_sources(config.data.train, config.base_directory), config, ()
    )
    rows_by_key = {row.key: row for row in dataset.examples}
    population = [rows_by_key[key] for key in sorted(rows_by_key)[:POPULATION_ROWS]]

    for name, scenario in build_scenarios(experiment.embedder).items():
        held_count = 0
        for seed in range(arguments.trials):
            trial_rng = random.Random(f"{name} {seed}")
            shuffled = trial_rng.sample(population, len(population))
            held_count += is_held(
                experiment,
                population,
                *scenario(shuffled[:TRUSTED_ROWS], shuffled[TRUSTED_ROWS:], trial_rng),
            )
        print(f"{name}: held in {held_count} of {arguments.trials}", flush=True)


if __name__ == "__main__":
    main()
