"""Rationales that the teacher model generates.

The teacher never sees a row's gold answer, and a rationale is accepted only if it reaches it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from explora.core.errors import RunError
from explora.core.example import Example, Exemplars
from explora.evaluation.evaluator import Evaluator
from explora.evaluation.model_roles import ModelRoles
from explora.evaluation.records import EvaluationTags
from explora.experiment.experiment import ExemplarCandidates, Experiment
from explora.experiment.preflight import check_exemplars_fit_context
from explora.optimizers.rationales import extract_explained_example
from explora.parsing.normalization import normalize_answer, tokenize_words
from explora.prompt.prompt import EvaluationItem, PromptSpec
from explora.prompt.published import PublishedPrompt
from explora.prompt.strategies import PostHocExplanation, SampledCall

SAMPLING_TEMPERATURE = 0.7
MAX_CALLS_PER_RATIONALE = 5
"""One zero-shot call, then two post-hoc attempts of two calls each."""
MIN_CANDIDATES_PER_SHOT = 4
MAX_VARIANTS_PER_EXEMPLAR = 7
MAX_JACCARD_SIMILARITY = 0.8
"""Two explanations whose sets of words are more similar than this are duplicates."""


def select_rationale_candidates(
    experiment: Experiment, published: PublishedPrompt | None
) -> list[Example]:
    """Return the candidates that need a rationale, in the order of the split.

    They are those that the config or `published` uses, and a sample that takes the lowest keys of
    each answer in round-robin order.
    """
    candidates = experiment.redact_rows(experiment.dataset.splits["candidates"])
    search_config = experiment.config.search
    candidates_by_answer: dict[str, list[Example]] = defaultdict(list)
    for candidate in candidates:
        candidates_by_answer[normalize_answer(candidate.answer)].append(candidate)
    interleaved = filter(None, chain.from_iterable(zip_longest(*candidates_by_answer.values())))
    sample_size = max(search_config.rationale_count, MIN_CANDIDATES_PER_SHOT * search_config.shots)
    sample = set(islice(interleaved, sample_size))
    required_ids = _get_required_ids(experiment, published)
    return [row for row in candidates if row in sample or row.id in required_ids]


def generate_rationales(
    experiment: Experiment, model_roles: ModelRoles, published: PublishedPrompt | None
) -> ExemplarCandidates:
    """Return the candidates that received a rationale, and those that are required regardless.

    Raises:
        RunError: Fewer than `search.shots` candidates received a rationale.
    """
    candidates = select_rationale_candidates(experiment, published)
    shots = experiment.config.search.shots
    teacher, template = model_roles.teacher_evaluator, experiment.teacher_template
    zero_shot_prompt = PromptSpec.from_exemplars(template, ())
    items = [(zero_shot_prompt, row) for row in candidates]
    explained_by_id = {row.id: row for row in _explain_examples(teacher, items)}

    # Small models cannot answer and explain in one call, or answer at all without exemplars.
    accepted_rows = [row for row in candidates if row not in teacher.rejected_queries]
    for exemplars in (accepted_rows[: 1 + shots], accepted_rows[-1 - shots :]):
        items = []
        for row in candidates:
            if row.id not in explained_by_id:
                other_exemplars = _exclude_row(exemplars, row)[:shots]
                prompt = PromptSpec.from_exemplars(template, other_exemplars, PostHocExplanation())
                items.append((prompt, row))
        explained_by_id |= {row.id: row for row in _explain_examples(teacher, items)}
    if len(explained_by_id) < shots:
        raise RunError(
            f"{teacher.model.spec.name} explained and correctly answered {len(explained_by_id)} of "
            f"{len(candidates)} candidates, but search.shots is {shots}; set a stronger teacher, "
            "or raise its max_tokens or search.written"
        )

    retained_ids = explained_by_id.keys() | _get_required_ids(experiment, published)
    rows = [explained_by_id.get(row.id, row) for row in candidates if row.id in retained_ids]
    check_exemplars_fit_context(experiment, model_roles, rows, shots)
    return ExemplarCandidates.from_experiment(experiment).with_rows(rows)


def generate_variants(
    experiment: Experiment, model_roles: ModelRoles, exemplars: Exemplars, sample_count: int
) -> list[list[Example]]:
    """Return for each exemplar a list of itself and its variants with other explanations.

    `sample_count` explanations are sampled for each exemplar from a prompt of the other exemplars
    (leave-one-out). The most frequent variants come first.
    """
    template, strategy = experiment.teacher_template, SampledCall(SAMPLING_TEMPERATURE)
    items = [
        (PromptSpec.from_exemplars(template, _exclude_row(exemplars, exemplar), strategy), exemplar)
        for exemplar in exemplars
    ]
    sample_counts = Counter(_explain_examples(model_roles.teacher_evaluator, items * sample_count))
    samples = [sample for sample, _ in sample_counts.most_common()]
    variants_by_exemplar = [
        _deduplicate_variants([exemplar, *(row for row in samples if row.id == exemplar.id)])
        for exemplar in exemplars
    ]
    longest_variants = [
        max(variants, key=lambda variant: variant.character_count)
        for variants in variants_by_exemplar
    ]
    check_exemplars_fit_context(experiment, model_roles, longest_variants, len(exemplars))
    return variants_by_exemplar


def _explain_examples(teacher: Evaluator, items: Sequence[EvaluationItem]) -> list[Example]:
    """Return the examples that `teacher` answered correctly, each with its rationale."""
    model_name = teacher.model.spec.config.name
    results = teacher.evaluate(items, EvaluationTags("write", "teacher"))
    return [row for result in results if (row := extract_explained_example(result, model_name))]


def _exclude_row(rows: Sequence[Example], excluded_row: Example) -> Exemplars:
    return tuple(row for row in rows if row is not excluded_row)


def _deduplicate_variants(variants: Sequence[Example]) -> list[Example]:
    variants_by_words: dict[frozenset[str], Example] = {}
    for variant in variants:
        words = frozenset(tokenize_words(variant.rationale or ""))
        if all(
            len(words & other_words) <= MAX_JACCARD_SIMILARITY * len(words | other_words)
            for other_words in variants_by_words
        ):
            variants_by_words[words] = variant
    return list(variants_by_words.values())[: 1 + MAX_VARIANTS_PER_EXEMPLAR]


def _get_required_ids(experiment: Experiment, published: PublishedPrompt | None) -> set[str]:
    """Return the ids of the rows that the config references or `published` always includes."""
    static_exemplars = published.spec.static_exemplars if published else ()
    return {
        *chain.from_iterable(experiment.dataset.ids_by_setting.values()),
        *(exemplar.id for exemplar in static_exemplars),
    }
