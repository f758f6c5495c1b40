"""Record a model's outcome for every subset of a few candidates, on every example.

    python benchmarks/record_outcomes.py trec/trec.yaml tables/trec.npz
    python benchmarks/search.py tables

A subset takes one candidate from each of `search.shots` clusters, so a table takes
EACH ** shots * EXAMPLES calls. Responses are cached, so a rerun resumes an interrupted recording.
"""

import argparse
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from explora.config.loader import load_config
from explora.core.errors import ExploraError, InputError
from explora.core.example import Example, Exemplars, Inputs
from explora.evaluation.checks import check_responses
from explora.experiment.preflight import check_exemplars_fit_context
from explora.optimizers import OptimizerContext
from explora.optimizers.subset_search import SubsetSpace, build_row_features
from explora.search import Subset

from speed.common import open_optimizer_context

Arrays = dict[str, Any]
"""The arrays of an `.npz` file, by name."""


def record_table(
    context: OptimizerContext, candidates_per_cluster: int, example_count: int
) -> Arrays:
    """Evaluate every subset on `example_count` validation examples, and return the table.

    Raises `InputError` if the config has pinned exemplars or generated rationales.
    """
    experiment = context.experiment
    if experiment.config.task.needs_generated_rationales or context.candidates.pinned_exemplars:
        raise InputError("an outcome table supports neither search.pin nor generated explanations")
    clusters = _sample_clusters(context, candidates_per_cluster)
    candidates = [candidate for cluster in clusters for candidate in cluster]
    check_exemplars_fit_context(experiment, context.model_roles, candidates, len(clusters))
    examples = experiment.validation_examples[:example_count]
    space = SubsetSpace(experiment.template, candidates, examples)
    subsets = [space.encode_subset(exemplars) for exemplars in product(*clusters)]
    print(f"{len(subsets):,} subsets on {len(space.examples):,} examples", flush=True)
    outcome_arrays, accepted_examples = _evaluate_subsets(context, space, subsets)
    cluster_indices = [index for index, cluster in enumerate(clusters) for _ in cluster]
    return {
        **outcome_arrays,
        "subsets": np.array(subsets),
        "candidate_clusters": np.array(cluster_indices),
        **_compute_feature_arrays(context, candidates, accepted_examples),
    }


def _sample_clusters(context: OptimizerContext, sample_size: int) -> list[list[Example]]:
    rng, rows = context.rng, context.candidates.sampled_rows
    return [
        [rows[index] for index in rng.permutation(slot)[:sample_size]] for slot in context.slots
    ]


def _evaluate_subsets(
    context: OptimizerContext, space: SubsetSpace, subsets: Sequence[Subset]
) -> tuple[Arrays, list[Example]]:
    """Return arrays indexed [subset, example], and their examples: those never rejected."""
    shape = (len(subsets), len(space.examples))
    scores = np.full(shape, np.nan, np.float32)
    answer_ids, output_tokens = np.zeros((2, *shape), np.uint32)
    vocabulary = {"": 0}  # the empty answer represents an unparsed response
    for subset_index, subset in enumerate(subsets):
        prompt = space.build_prompt(subset)
        results = context.evaluate_round([(prompt, example) for example in space.examples])
        if subset_index == 0:
            check_responses(results, context.model_roles.search_evaluator)
        for result in results:
            outcome = space.encode_outcome(result)
            cell = subset_index, outcome.example_index
            scores[cell] = 1 - outcome.loss
            answer_ids[cell] = vocabulary.setdefault(outcome.answer or "", len(vocabulary))
            output_tokens[cell] = sum(
                completion.completion_tokens for completion in result.completions
            )
        accuracy = np.nanmean(scores[subset_index])
        print(f"Subset {subset_index + 1} of {len(subsets)}: {accuracy:.1%}", flush=True)
    is_accepted = ~np.isnan(scores).any(axis=0)
    arrays = {
        "correct": scores[:, is_accepted],
        "prediction": answer_ids[:, is_accepted],
        "output_tokens": output_tokens[:, is_accepted],
        "vocab": np.array(list(vocabulary)),
    }
    return arrays, [space.examples[index] for index in np.flatnonzero(is_accepted)]


def _compute_feature_arrays(
    context: OptimizerContext, candidates: Sequence[Example], examples: Sequence[Example]
) -> Arrays:
    """Return each row's embedding, its answer, and the number of tokens it adds to a prompt."""
    evaluator = context.model_roles.search_evaluator

    def count_tokens(exemplars: Exemplars, query: Inputs) -> int:
        request = evaluator.build_first_request(context.build_static_prompt(exemplars), query)
        return evaluator.model.count_tokens(request)

    shortest_query = min(examples, key=lambda example: len(example.text)).inputs
    zero_shot_tokens = count_tokens((), shortest_query)
    template_tokens = count_tokens((), dict.fromkeys(shortest_query, "0")) - 1
    arrays: Arrays = {
        "candidate_tokens": np.array(
            [count_tokens((row,), shortest_query) - zero_shot_tokens for row in candidates]
        ),
        "example_tokens": np.array(
            [max(count_tokens((), row.inputs) - template_tokens, 1) for row in examples]
        ),
    }
    for prefix, rows in [("candidate", candidates), ("example", examples)]:
        arrays[f"{prefix}_embeddings"] = context.embed_examples(rows).astype(np.float16)
        arrays[f"{prefix}_answers"] = np.array(build_row_features(rows, evaluator.scorer).answers)
    return arrays


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config")
    parser.add_argument("table", type=Path, help="the .npz file to write")
    parser.add_argument("--each", type=int, default=3, help="candidates per cluster (3)")
    parser.add_argument("--examples", type=int, default=400, help="maximum validation rows (400)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args(argv)
    if min(arguments.each, arguments.examples) < 2:
        parser.error(
            f"--each ({arguments.each}) and --examples ({arguments.examples}) must be at least 2"
        )
    try:
        with open_optimizer_context(load_config(arguments.config, arguments.set)) as context:
            arrays = record_table(context, arguments.each, arguments.examples)
    except ExploraError as error:
        parser.exit(error.exit_status, f"{error}\n")
    arguments.table.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(arguments.table, **arrays)


if __name__ == "__main__":
    main()
