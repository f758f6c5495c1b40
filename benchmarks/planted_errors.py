"""Measure the recall of injected label errors at the top of `audit`'s ranking.

python benchmarks/planted_errors.py CONFIG [--seeds N] [--set KEY=VALUE]...
"""

import argparse
import random
from collections.abc import Sequence
from statistics import fmean

from explora.commands.audit import rank_label_issues
from explora.config.loader import load_config
from explora.core.example import Example
from explora.core.tombstones import ErasedRows
from explora.dataset.loading import load_unsplit_dataset
from explora.dataset.sources import fetch_sources
from explora.engines.spec import locate_model
from explora.retrieval.embedder import Embedder, choose_embedder

ERROR_FRACTION = 0.02
REVIEWED_FRACTION = 0.03


def inject_label_errors(
    examples: Sequence[Example], labels: Sequence[str], seed: int
) -> tuple[list[Example], set[str]]:
    """Return `examples` with `ERROR_FRACTION` of them mislabeled, and the sources of those."""
    rng = random.Random(f"planted {seed}")
    noisy_examples, error_sources = list(examples), set()
    for index in rng.sample(range(len(examples)), round(ERROR_FRACTION * len(examples))):
        example, source = examples[index], f"planted {index}"
        wrong_label = rng.choice([label for label in labels if label != example.answer])
        noisy_examples[index] = Example.create(example.inputs, wrong_label, source=source)
        error_sources.add(source)
    return noisy_examples, error_sources


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    config = load_config(arguments.config, arguments.set)
    sources = fetch_sources(config.data.train, config.base_directory)
    dataset = load_unsplit_dataset(sources, config, ErasedRows())
    answer_format = config.task.build_answer_format(dataset.labels)
    embedder_name = choose_embedder([example.text for example in dataset.examples])
    embedder = Embedder(
        *locate_model(embedder_name, None, config.base_directory)[:2], config.workspace_directory
    )

    recalls = []
    for seed in range(arguments.seeds):
        examples, error_sources = inject_label_errors(dataset.examples, dataset.labels, seed)
        issues = rank_label_issues(examples, answer_format, {}, embedder)
        reviewed_issues = issues[: round(REVIEWED_FRACTION * len(examples))]
        hit_count = sum(issue["source"] in error_sources for issue in reviewed_issues)
        recalls.append(hit_count / len(error_sources))
        print(
            f"Seed {seed}: {hit_count} of {len(error_sources)} in the top {REVIEWED_FRACTION:.0%}",
            flush=True,
        )
    print(f"{config.name}: {fmean(recalls):.1%} ({min(recalls):.1%} to {max(recalls):.1%})")


if __name__ == "__main__":
    main()
