"""Incremental search: updating the published prompt when only the training data has changed.

A retrieval prompt gets an index of the current rows, at no cost in model calls. A static prompt is
compared with copies of itself that each swap in one new row, on a fraction of `search.budget`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from explora.core.example import Example, Exemplars
from explora.evaluation.records import ExampleResult
from explora.experiment.experiment import ExemplarCandidates, Experiment
from explora.experiment.incumbent import MISSING_PIN_REASON, Incumbent
from explora.experiment.previous_state import PreviousState
from explora.optimizers.base import OptimizationResult, Optimizer, OptimizerContext
from explora.optimizers.length_filter import LengthFilter
from explora.optimizers.subset_search import SubsetSpace, build_row_features
from explora.prompt.prompt import PromptSpec
from explora.registry.state import SearchCheckpoint
from explora.retrieval.embedder import Embedder
from explora.retrieval.selectors import ExemplarSelector, StaticSelector
from explora.search import SearchProblem
from explora.search.incremental import IncrementalSearch

INCREMENTAL_BUDGET_FRACTION = 0.25
MAX_NEW_CANDIDATE_FRACTION = 0.5
"""Above this fraction of new candidates, the previous search is stale and a full one runs."""
MAX_ROW_GROWTH_FACTOR = 2
"""Above this growth since the last full search, another prompt structure may be better."""
MAX_PENDING_CANDIDATES = 200
MAX_REPAIRED_SUBSETS = 8
SAME_ANSWER_BONUS = 2
"""Spans the range of cosine similarity, so that a swap preserves the label balance if it can."""


def should_search_incrementally(
    optimizer: Optimizer,
    experiment: Experiment,
    candidates: ExemplarCandidates,
    previous_state: PreviousState,
    incumbent: Incumbent,
) -> bool:
    """Return whether `run_incremental_search` can replace a full search by `optimizer`."""
    prompt = incumbent.prompt
    if not (
        optimizer.supports_incremental
        and previous_state.has_same_config
        and prompt.template.is_optimizable
    ):
        return False
    only_lacks_pin = prompt.is_static and incumbent.config_mismatch_reason == MISSING_PIN_REASON
    if incumbent.empty_slot_count or (incumbent.config_mismatch_reason and not only_lacks_pin):
        return False
    if incumbent.replacement_reason and prompt.template.adds_reasoning:
        return False  # Only a full search generates the rationale that a replacement needs.
    searched_row_count = previous_state.checkpoint.searched_rows or math.inf
    max_row_count = MAX_ROW_GROWTH_FACTOR * searched_row_count
    if optimizer.searches_structure and experiment.dataset.row_count > max_row_count:
        return False
    new_candidate_count = len(_find_new_candidates(candidates, previous_state))
    max_new_candidate_count = MAX_NEW_CANDIDATE_FRACTION * len(candidates.rows)
    return (
        _is_updatable(prompt, experiment, candidates)
        and new_candidate_count <= max_new_candidate_count
    )


def run_incremental_search(
    optimizer: Optimizer,
    context: OptimizerContext,
    previous_state: PreviousState,
    incumbent: Incumbent,
) -> OptimizationResult:
    """Propose updates of the incumbent's prompt that use the new rows."""
    prompt = incumbent.prompt
    if rebuilt_prompt := rebuild_retrieval_prompt(context, prompt):
        result = OptimizationResult([rebuilt_prompt], is_full_search=False)
    else:
        search_context = context
        if optimizer.searches_structure or context.search_config.prompt_tokens:
            search_context = _exclude_long_candidates(context, prompt)
        result = _search_swapped_subsets(search_context, previous_state, incumbent)
    if rebuilt_prompt or optimizer.searches_structure:
        result = replace(result, classifier_baseline=context.classifier_baseline)
    return optimizer.refine_incremental_result(context, previous_state, result)


def rebuild_retrieval_prompt(context: OptimizerContext, prompt: PromptSpec) -> PromptSpec | None:
    """Return `prompt` with an index of the current rows and its static exemplars repaired.

    Return None if `prompt` has no index, or if the current task cannot rebuild its selectors.
    """
    unindexed = [selector for selector in prompt.selectors if selector.get_index() is None]
    if not (prompt.has_index and _are_static(unindexed)):
        return None
    input_names = list(prompt.template.inputs)
    if any(list(row.inputs) != input_names for row in prompt.exemplars[:1]):
        return None

    def rebuild_selector(selector: ExemplarSelector) -> ExemplarSelector:
        if selector.get_index() is not None:
            return selector.with_index(context.exemplar_index)
        if all(map(context.candidates.is_allowed, selector.exemplars)):
            return selector
        candidates = replace(context.trusted_candidates, pinned_ids=())
        subsets = build_repaired_subsets(
            selector.exemplars, candidates, context.experiment.embedder
        )
        return StaticSelector(subsets[0])

    return replace(prompt, selectors=tuple(map(rebuild_selector, prompt.selectors)))


def update_checkpoint(
    checkpoint: SearchCheckpoint, result: OptimizationResult, published: PromptSpec
) -> SearchCheckpoint:
    """Return `checkpoint` with the predictions in `result` that a later search can reuse."""

    def is_comparable(prompt: PromptSpec) -> bool:
        return (
            prompt.template.optimized_fields == published.template.optimized_fields
            and prompt.is_static
            and published.is_static
            and prompt.shots == published.shots
        )

    top_subsets = checkpoint.top_subsets or [
        list(_get_ids(ranked.prompt.exemplars))
        for ranked in result.ranked_prompts
        if is_comparable(ranked.prompt)
    ]
    pending_ids = checkpoint.pending_ids if result.pending_ids is None else result.pending_ids
    pending_id_set = set(pending_ids)
    retained_subsets = {*map(tuple, top_subsets), _get_ids(published.exemplars)}
    answers_by_subset: dict[tuple[str, ...], dict[str, str | None]] = defaultdict(dict)
    for example_result in result.example_results:
        if not is_comparable(example_result.prompt):
            continue
        ids = _get_ids(example_result.exemplars)
        if ids in retained_subsets or not pending_id_set.isdisjoint(ids):
            answers_by_subset[ids][example_result.example.key] = example_result.answer
    return checkpoint.with_updates(
        top_subsets=top_subsets,
        pending_ids=pending_ids,
        predictions=[(list(ids), answers) for ids, answers in answers_by_subset.items()],
    )


def build_swapped_subsets(
    base: Exemplars, new_candidates: Sequence[Example], pinned: Exemplars, embedder: Embedder
) -> dict[str, Exemplars]:
    """Map each new candidate's id to `base` with it replacing the most similar unpinned row."""
    unpinned = [exemplar for exemplar in base if exemplar not in pinned]
    new_candidates = [candidate for candidate in new_candidates if candidate not in base]
    if not unpinned or not new_candidates:
        return {}
    nearest_indices = _compute_similarities(new_candidates, unpinned, embedder).argmax(axis=1)
    return {
        candidate.id: tuple(candidate if row == unpinned[index] else row for row in base)
        for candidate, index in zip(new_candidates, nearest_indices, strict=True)
    }


def build_repaired_subsets(
    subset: Exemplars, candidates: ExemplarCandidates, embedder: Embedder
) -> list[Exemplars]:
    """Return versions of `subset` with every pin and only allowed rows, least changed first."""
    exemplars = _insert_missing_pins(subset, candidates, embedder)
    removed = [exemplar for exemplar in exemplars if not candidates.is_allowed(exemplar)]
    if not removed:
        return [tuple(exemplars)]
    unused = [row for row in candidates.sampled_rows if row not in exemplars]
    if len(unused) < len(removed):
        return [(*(exemplar for exemplar in exemplars if exemplar not in removed), *unused)]
    similarities = _compute_similarities(removed, unused, embedder)
    repaired_subsets = []
    for _ in range(min(MAX_REPAIRED_SUBSETS, len(unused) // len(removed))):
        replacements = {}
        for removed_index, exemplar in enumerate(removed):
            nearest_index = int(similarities[removed_index].argmax())
            replacements[exemplar] = unused[nearest_index]
            similarities[:, nearest_index] = -np.inf
        repaired_subsets.append(tuple(replacements.get(row, row) for row in exemplars))
    return repaired_subsets


def _is_updatable(
    prompt: PromptSpec, experiment: Experiment, candidates: ExemplarCandidates
) -> bool:
    """Return whether `prompt` has a supported structure and about half its static rows remain."""
    retained = [row for row in prompt.static_exemplars if candidates.is_allowed(row)]
    if 2 * len(retained) < len(prompt.static_exemplars) - 1:
        return False
    if not prompt.is_static:
        return prompt.selectors[-1].get_index() is not None and _are_static(prompt.selectors[:-1])
    has_explanation = prompt.template.has_explanation
    return (
        all(_matches_training_row(row, candidates, has_explanation) for row in retained)
        and experiment.config.search.fixed_shot_count in (None, prompt.shots)
        and prompt.shots >= len(candidates.pinned_exemplars)
    )


def _matches_training_row(
    exemplar: Example, candidates: ExemplarCandidates, has_explanation: bool
) -> bool:
    """With `has_explanation`, ignore the rationale, since it may have been optimized."""
    (row,) = candidates.find_exemplars([exemplar.id]) or (None,)
    if row is None:
        return False
    return row == exemplar or (has_explanation and row.answer == exemplar.answer)


def _exclude_long_candidates(context: OptimizerContext, prompt: PromptSpec) -> OptimizerContext:
    short_candidates = LengthFilter(context).filter_candidates(prompt.template, prompt.shots)
    retained_ids = {row.id for row in (*short_candidates.rows, *prompt.exemplars)}
    rows = [row for row in context.candidates.rows if row.id in retained_ids]
    return replace(context, candidates=context.candidates.with_rows(rows))


def _search_swapped_subsets(
    context: OptimizerContext, previous_state: PreviousState, incumbent: Incumbent
) -> OptimizationResult:
    """Compare the published subset with copies that each swap in one new or pending row."""
    experiment, checkpoint = context.experiment, previous_state.checkpoint
    published = incumbent.prompt
    published_by_id = {
        row.id: row for row in filter(context.candidates.is_allowed, published.exemplars)
    }
    candidates = context.candidates.with_rows(
        [published_by_id.get(row.id, row) for row in context.candidates.rows]
    )
    pending_rows = _find_new_candidates(candidates, previous_state)
    for row_id in checkpoint.pending_ids:
        pending_rows += candidates.find_exemplars([row_id]) or ()
    if published.template.adds_reasoning:
        pending_rows = [row for row in pending_rows if row.rationale]
    repaired_subsets = build_repaired_subsets(published.exemplars, candidates, experiment.embedder)
    base = repaired_subsets[0]
    swapped_subsets = build_swapped_subsets(
        base,
        pending_rows[:MAX_PENDING_CANDIDATES],
        candidates.pinned_exemplars,
        experiment.embedder,
    )
    challengers = list(swapped_subsets.values())
    if incumbent.replacement_reason:
        challengers = [*repaired_subsets, *_load_top_subsets(checkpoint, candidates), *challengers]
    challengers = _exclude_rejected_subsets(challengers, published, previous_state)

    subsets = dict.fromkeys([base, *challengers])
    exemplars = list(dict.fromkeys(exemplar for subset in subsets for exemplar in subset))
    space = SubsetSpace(published.template, exemplars, experiment.search_examples)
    scorer = context.model_roles.search_evaluator.scorer
    previous_results = _rescore_predictions(context, candidates, checkpoint)
    problem = SearchProblem(
        slots=[],
        candidates=build_row_features(exemplars, scorer),
        examples=build_row_features(space.examples, scorer),
        budget=int(INCREMENTAL_BUDGET_FRACTION * context.search_config.budget),
    )
    search = IncrementalSearch(
        problem,
        space.encode_subset(base),
        list(map(space.encode_subset, challengers)),
        [
            space.encode_outcome(result)
            for result in previous_results
            if result.exemplars in subsets
        ],
    )
    rejected_candidates = context.model_roles.rejected_candidates
    new_results = space.run_search(search, context.evaluate_round, rejected_candidates)

    active_challengers = set(search.get_active_challengers())
    pending_ids = [
        row_id
        for row_id, subset in swapped_subsets.items()
        if subset in subsets
        and space.encode_subset(subset) in active_challengers
        and row_id not in rejected_candidates.reasons
    ]
    ranking = search.rank_subsets()
    if incumbent.replacement_reason:
        proposed_subsets = [ranked.subset for ranked in ranking]
    else:
        proposed_subsets = search.get_qualified_challengers()
    return OptimizationResult(
        prompts=[
            replace(space.build_prompt(subset), strategy=published.strategy)
            for subset in proposed_subsets
        ],
        ranked_prompts=space.build_ranked_prompts(ranking),
        example_results=previous_results + new_results,
        low_exemplar_sensitivity=previous_state.low_exemplar_sensitivity,
        pending_ids=pending_ids,
        is_full_search=False,
    )


def _find_new_candidates(
    candidates: ExemplarCandidates, previous_state: PreviousState
) -> list[Example]:
    return [row for row in candidates.rows if previous_state.state.examples.get(row.key) != row.id]


def _load_top_subsets(
    checkpoint: SearchCheckpoint, candidates: ExemplarCandidates
) -> list[Exemplars]:
    """Return the checkpoint's subsets whose rows all still exist and include every pin."""
    pins = set(candidates.pinned_exemplars)
    subsets = map(candidates.find_exemplars, checkpoint.top_subsets)
    return [subset for subset in subsets if subset and pins <= set(subset)]


def _exclude_rejected_subsets(
    subsets: Sequence[Exemplars], published: PromptSpec, previous_state: PreviousState
) -> list[Exemplars]:
    """Drop the subsets whose prompt was rejected by the gate or rolled back."""
    rejected_ids = {
        *previous_state.checkpoint.rejected,
        *previous_state.state.rolled_back_selection_ids,
    }
    return [
        subset
        for subset in subsets
        if PromptSpec.from_exemplars(published.template, subset, published.strategy).selection_id
        not in rejected_ids
    ]


def _rescore_predictions(
    context: OptimizerContext, candidates: ExemplarCandidates, checkpoint: SearchCheckpoint
) -> list[ExampleResult]:
    """Score the checkpoint's predictions against the current gold answers."""
    examples_by_key = {example.key: example for example in context.experiment.search_examples}
    predictions = [
        (subset, answer, examples_by_key[key])
        for ids, answers in checkpoint.predictions
        if (subset := candidates.find_exemplars(ids))
        for key, answer in answers.items()
        if key in examples_by_key
    ]
    scorer = context.model_roles.search_evaluator.scorer
    losses = scorer.compute_losses([(answer, example) for _, answer, example in predictions])
    return [
        ExampleResult(context.build_static_prompt(subset), subset, example, answer, loss, [])
        for (subset, answer, example), loss in zip(predictions, losses, strict=True)
    ]


def _insert_missing_pins(
    subset: Exemplars, candidates: ExemplarCandidates, embedder: Embedder
) -> list[Example]:
    """Let each missing pin replace the most similar unpinned row, a disallowed one if any."""
    exemplars, pins = list(subset), candidates.pinned_exemplars
    for pin in pins:
        if pin in subset:
            continue
        unpinned = [exemplar for exemplar in exemplars if exemplar not in pins]
        replaceable = [row for row in unpinned if not candidates.is_allowed(row)] or unpinned
        nearest_index = int(_compute_similarities([pin], replaceable, embedder).argmax())
        exemplars[exemplars.index(replaceable[nearest_index])] = pin
    return exemplars


def _compute_similarities(
    rows: Sequence[Example], columns: Sequence[Example], embedder: Embedder
) -> np.ndarray:
    """Return the matrix of cosine similarities, plus `SAME_ANSWER_BONUS` for equal answers."""
    embeddings = embedder([example.text for example in (*rows, *columns)])
    cosines = embeddings[: len(rows)] @ embeddings[len(rows) :].T
    same_answer = np.array([[row.answer == column.answer for column in columns] for row in rows])
    return np.asarray(cosines + SAME_ANSWER_BONUS * same_answer)


def _are_static(selectors: Sequence[ExemplarSelector]) -> bool:
    return all(isinstance(selector, StaticSelector) for selector in selectors)


def _get_ids(exemplars: Exemplars) -> tuple[str, ...]:
    return tuple(exemplar.id for exemplar in exemplars)
