"""The `explain` command: choosing an explanation for each exemplar of the published prompt.

The method is that of Ye and Durrett (2023). Variants of each explanation are generated, unlabeled
questions get silver labels by the majority vote of random combinations of variants, and a search
finds the combination that agrees best with those labels. The search can shortlist combinations by
one-shot accuracy (OSAcc) or by one-shot log-likelihood (OSLL).
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, permutations, product
from typing import NamedTuple

import numpy as np

from explora._util.hashing import compute_digest
from explora.config import Config, ExplainConfig
from explora.config.model import LOGPROBS_REQUIRED_MESSAGE
from explora.core.errors import InputError, RunError, mark_private
from explora.core.example import Example, Exemplars
from explora.core.request import RequestFailure
from explora.core.results import ExplanationSearchSummary
from explora.dataset.rows import read_rows
from explora.dataset.sources import fetch_sources
from explora.evaluation.evaluator import Evaluator
from explora.evaluation.metrics import compute_metrics, compute_paired_metrics
from explora.evaluation.model_roles import ModelRoles
from explora.evaluation.records import EvaluationTags
from explora.experiment.experiment import ExemplarCandidates, Experiment
from explora.experiment.incumbent import Incumbent, find_incumbent
from explora.experiment.previous_state import PreviousState
from explora.explanations.strategies import EXPLAIN_STRATEGIES
from explora.optimizers.base import OptimizationResult, RoundEvaluator
from explora.optimizers.subset_search import SubsetSpace, build_row_features
from explora.parsing import AnswerFormat
from explora.promotion.inference_config import resolve_inference_config
from explora.prompt.prompt import PromptSpec
from explora.prompt.serialization import is_same_inference_config
from explora.prompt.strategies import Prediction, run_majority_vote
from explora.prompt.template import PromptTemplate
from explora.search import Search, SearchProblem
from explora.search.adaptive import AdaptiveSearch
from explora.search.base import sample_subsets
from explora.search.baselines import ProxyShortlistSearch
from explora.search.surrogate import FloatArray
from explora.store.workspace import TombstoneFile

# The stage sizes of the paper, which are scaled down to fit `explain.budget`.
DEFAULT_SAMPLE_COUNT = 40
DEFAULT_QUESTION_COUNT = 256
DEFAULT_VOTER_COUNT = 48
GENERATION_BUDGET_FRACTION = 0.1
LABELING_BUDGET_FRACTION = 0.4
MIN_VOTERS = 5
MIN_UNLABELED_QUESTIONS = 10
MIN_MINORITY_LABEL_FRACTION = 0.05
"""The fraction of silver labels that must differ from the most common one."""
MAX_DIAGNOSTIC_QUESTIONS = 30
"""The number of questions that are labeled if no variant was generated."""
MAX_REPORTED_SILVER_LABELS = 10


@dataclass(frozen=True)
class StageSizes:
    """The explanations to sample per exemplar, the questions to label, and the voting prompts."""

    sample_count: int
    question_count: int
    voter_count: int


@dataclass(frozen=True)
class ExplanationVariants:
    """The variants of each exemplar, starting with the published one, and their request count."""

    variants_by_exemplar: Sequence[Sequence[Example]]
    request_count: int

    @property
    def rows(self) -> list[Example]:
        """The variants of all exemplars, concatenated."""
        return [variant for variants in self.variants_by_exemplar for variant in variants]

    @property
    def slots(self) -> list[range]:
        """For each exemplar, the indices of its variants in `rows`."""
        sizes = list(map(len, self.variants_by_exemplar))
        return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


class PseudoLabelResult(NamedTuple):
    """The questions with silver labels, and the number of requests that labeled them."""

    examples: Sequence[Example]
    request_count: int


class VariantSearchResult(NamedTuple):
    """The best combinations of variants, and what the search used to find them."""

    optimization_result: OptimizationResult
    request_count: int
    used_likelihood: bool


def find_seed_prompt(
    experiment: Experiment, model_roles: ModelRoles, previous_state: PreviousState
) -> Incumbent:
    """Return the published prompt, whose explanations are to be optimized.

    Raises:
        InputError: No up-to-date prompt with static, explained exemplars is published, or
            `explain.strategy` cannot be used with the prompt or the model.
    """
    config = experiment.config
    strategy_name = config.explain.strategy
    needs_likelihoods = EXPLAIN_STRATEGIES[strategy_name].needs_likelihoods
    if needs_likelihoods and not config.model.capabilities.supports_text_scoring:
        raise InputError(f"explain.strategy: {strategy_name} {LOGPROBS_REQUIRED_MESSAGE}")
    published = previous_state.published
    template = experiment.template
    if published and published.spec.template.adds_reasoning:
        template = experiment.merge_optimized_fields(published.spec.template)
    if not template.has_explanation:
        raise InputError("the task shows no explanations: set task.explanation, and run select")
    candidates = ExemplarCandidates.from_experiment(experiment)
    incumbent = find_incumbent(experiment, model_roles, candidates, previous_state)
    if not (incumbent and previous_state.published):
        raise InputError(
            f"{config.prompt_directory} has no published prompt; run explora select first"
        )
    prompt = incumbent.prompt
    if incumbent.replacement_reason or not is_same_inference_config(
        previous_state.published.document,
        resolve_inference_config(model_roles.final_evaluator, prompt),
    ):
        cause = incumbent.replacement_reason or "the task or model changed"
        raise InputError(f"the published prompt is out of date ({cause}); run explora select first")
    if not (prompt.is_static and prompt.exemplars):
        raise InputError(
            "explain needs a prompt with fixed exemplars; set search.shape: fixed and "
            "search.shots, and run select"
        )
    if prompt.template.omit_rationales:
        raise InputError(
            "the published prompt omits its explanations; set task.explanation, and run select"
        )
    if needs_likelihoods and len(prompt.exemplars) < 2:
        raise InputError(
            f"explain.strategy: {strategy_name} needs at least 2 exemplars, but the published "
            f"prompt has {len(prompt.exemplars)}"
        )
    return incumbent


def load_unlabeled_questions(experiment: Experiment, exemplars: Exemplars) -> list[Example]:
    """Return questions from `data.unlabelled`, or else from the validation split.

    They exclude `exemplars` and the gate and test splits. They have only inputs, so that no later
    step can read a gold label.

    Raises:
        InputError: There are fewer than `MIN_UNLABELED_QUESTIONS`.
    """
    splits = experiment.dataset.splits
    max_count = experiment.config.explain.questions or DEFAULT_QUESTION_COUNT
    excluded_keys = {row.key for row in (*exemplars, *splits["gate"], *splits["test"])}
    eligible_rows = (row for row in _iter_question_rows(experiment) if row.key not in excluded_keys)
    rows = list(islice(eligible_rows, max_count))
    if len(rows) < MIN_UNLABELED_QUESTIONS:
        raise InputError(
            f"data.unlabelled has {len(rows)} distinct questions outside the prompt, "
            f"the gate and the test split; {MIN_UNLABELED_QUESTIONS} are needed"
        )
    return [Example("", row.key, row.inputs, "", source=row.source) for row in rows]


def compute_stage_sizes(
    config: ExplainConfig, exemplar_count: int, available_question_count: int
) -> StageSizes:
    """Return the configured size of each stage, or else the largest that fits `config.budget`.

    Raises:
        InputError: The budget is too small for these sizes and a minimal search.
    """
    generation_budget = int(GENERATION_BUDGET_FRACTION * config.budget)
    labeling_budget = int(LABELING_BUDGET_FRACTION * config.budget)

    def fit_to_budget(budget: int, unit_cost: int, default_count: int) -> int:
        return min(max(budget // unit_cost, 1), default_count)

    sample_count = config.samples or fit_to_budget(
        generation_budget, exemplar_count, DEFAULT_SAMPLE_COUNT
    )
    question_count = config.questions or fit_to_budget(
        labeling_budget, config.voters or MIN_VOTERS, DEFAULT_QUESTION_COUNT
    )
    question_count = min(question_count, available_question_count)
    voter_count = config.voters or fit_to_budget(
        labeling_budget, question_count, DEFAULT_VOTER_COUNT
    )

    search_budget = question_count
    strategy = EXPLAIN_STRATEGIES[config.strategy]
    if strategy.needs_likelihoods:
        # OSLL scores each ordered pair of exemplars, in at least two variants of each.
        pair_count = 4 * exemplar_count * (exemplar_count - 1)
        search_budget = max(
            search_budget, math.ceil(pair_count / strategy.likelihood_budget_fraction)
        )
    required_budget = sample_count * exemplar_count + voter_count * question_count + search_budget
    if required_budget > config.budget:
        raise InputError(
            f"{sample_count} samples for {exemplar_count} exemplars, {voter_count} voters on "
            f"{question_count} questions and a search need an explain.budget of at least "
            f"{required_budget}, but it is {config.budget}"
        )
    return StageSizes(sample_count, question_count, voter_count)


def run_pseudo_labeling(
    experiment: Experiment,
    template: PromptTemplate,
    search_evaluator: Evaluator,
    variants: ExplanationVariants,
    questions: Sequence[Example],
    stage_sizes: StageSizes,
) -> PseudoLabelResult:
    """Give `questions` silver labels by the vote of random combinations of `variants`.

    If no new variant was generated, there is nothing to search and the result has no examples. A
    few questions are still answered, because the checks on their answers may reveal the cause.
    """
    question_count, voter_count = stage_sizes.question_count, stage_sizes.voter_count
    has_new_variants = len(variants.rows) > len(variants.slots)
    if not has_new_variants:
        question_count, voter_count = min(question_count, MAX_DIAGNOSTIC_QUESTIONS), 1
    space = SubsetSpace(template, variants.rows, [])
    rng = np.random.default_rng([experiment.config.search.seed, 2])
    voters = list(map(space.build_prompt, sample_subsets(variants.slots, voter_count, rng)))
    with search_evaluator.collect_request_keys() as request_keys:
        examples = label_by_majority_vote(search_evaluator, questions[:question_count], voters)
    check_label_diversity(examples, experiment.dataset.splits["candidates"], template.answer_format)
    return PseudoLabelResult(examples if has_new_variants else [], len(request_keys))


def label_by_majority_vote(
    search_evaluator: Evaluator, questions: Sequence[Example], voters: Sequence[PromptSpec]
) -> list[Example]:
    """Return the questions that have a usable majority answer, with that answer as their label.

    Raises:
        RunError: Too few questions have one.
    """
    template = voters[0].template
    answer_format = template.answer_format
    cast_votes: list[tuple[PromptSpec, int]] = []

    def convert_to_gold(answer: str | None) -> str | None:
        return answer and answer_format.convert_to_gold(answer)

    def query_voter(
        voter_index: int, question_indices: list[int]
    ) -> list[Prediction | RequestFailure]:
        voter = voters[voter_index]
        cast_votes.extend((voter, index) for index in question_indices)
        queries = [(voter, questions[index].inputs) for index in question_indices]
        return [
            result._replace(answer=convert_to_gold(result.answer))
            if isinstance(result, Prediction)
            else result
            for _, result in search_evaluator.predict(queries, "label")
        ]

    def has_agreement(prediction: Prediction) -> bool:
        # If all answers differ, the first voter's answer wins the vote without being a majority.
        answers = [
            answer_format.canonicalize_answer(answer)
            for generation in prediction.generations
            if (answer := convert_to_gold(generation.answer))
        ]
        return len(set(answers)) < len(answers) or len(voters) < 3

    labeled_by_index = {}
    results = run_majority_vote(query_voter, len(voters), len(questions), template)
    for index, result in enumerate(results):
        if isinstance(result, Prediction) and result.answer and has_agreement(result):
            example_id = compute_digest("silver", questions[index].key, result.answer)
            labeled_by_index[index] = replace(questions[index], id=example_id, answer=result.answer)
    examples = list(labeled_by_index.values())
    if len(examples) < min(MIN_UNLABELED_QUESTIONS, len(questions)) / 2:
        raise RunError(
            f"only {len(examples)} of {len(questions)} unlabelled questions got an answer that "
            "two voters share; check model.max_tokens, or raise explain.voters"
        )
    search_evaluator.recorder.record_examples({"silver": examples})
    # All these responses are cached, so this only records the voters' losses.
    items = [
        (voter, labeled_by_index[index]) for voter, index in cast_votes if index in labeled_by_index
    ]
    search_evaluator.evaluate(items, EvaluationTags("label", "voter", label_source="silver"))
    return examples


def check_label_diversity(
    pseudo_labeled_examples: Sequence[Example],
    gold_examples: Sequence[Example],
    answer_format: AnswerFormat,
) -> None:
    """Raise `RunError` if nearly all silver labels are equal, unless the gold labels are too.

    Agreement with constant labels would reward a prompt for ignoring its question.
    `gold_examples` are other rows of the same task.
    """

    def canonicalize_label(example: Example) -> str | None:
        answer = answer_format.parse_gold(example.answer)
        return answer_format.canonicalize_answer(answer) if answer else None

    silver_labels = list(map(canonicalize_label, pseudo_labeled_examples))
    gold_labels = list(map(canonicalize_label, gold_examples))
    ((majority_label, majority_count),) = Counter(silver_labels).most_common(1)
    minority_fraction = (len(silver_labels) - majority_count) / len(silver_labels)
    gold_fraction = gold_labels.count(majority_label) / len(gold_labels)
    if minority_fraction > min(MIN_MINORITY_LABEL_FRACTION, (1 - gold_fraction) / 2):
        return
    majority_answer = pseudo_labeled_examples[silver_labels.index(majority_label)].answer
    raise RunError(
        f"the model gives one answer, {mark_private(repr(majority_answer[:80]))}, to "
        f"{majority_count} of {len(silver_labels)} unlabelled questions; {gold_fraction:.0%} of "
        "the candidates have it. Such silver labels cannot distinguish explanations, so nothing "
        "was searched or published. Use a model that is above chance on this task, or more varied "
        "questions (data.unlabelled, explain.questions)"
    )


def search_variants(
    config: Config,
    seed_prompt: PromptSpec,
    search_evaluator: Evaluator,
    variants: ExplanationVariants,
    examples: Sequence[Example],
    budget: int,
    evaluate_round: RoundEvaluator,
) -> VariantSearchResult:
    """Rank combinations of `variants` by agreement with `examples`, within `budget` requests."""
    if not examples:
        return VariantSearchResult(OptimizationResult([]), 0, False)
    space = SubsetSpace(seed_prompt.template, variants.rows, examples)
    strategy = EXPLAIN_STRATEGIES[config.explain.strategy]
    with search_evaluator.collect_request_keys() as request_keys:
        likelihoods = _compute_likelihood_matrix(
            search_evaluator, space, variants.slots, strategy.likelihood_budget_fraction * budget
        )
        problem = SearchProblem(
            variants.slots,
            build_row_features(variants.rows, search_evaluator.scorer),
            build_row_features(examples, search_evaluator.scorer),
            budget - len(request_keys),
            config.search.seed,
        )
        search: Search
        if strategy.uses_shortlist:
            search = ProxyShortlistSearch(problem, strategy.uses_one_shot_accuracy, likelihoods)
        else:
            search = AdaptiveSearch(problem, skip_shortlist=True)
        space.run_search(search, evaluate_round)
    ranked_prompts = space.build_ranked_prompts(search.rank_subsets())
    prompts = [replace(ranked.prompt, strategy=seed_prompt.strategy) for ranked in ranked_prompts]
    return VariantSearchResult(
        OptimizationResult(prompts, ranked_prompts), len(request_keys), likelihoods is not None
    )


def compare_with_seed_prompt(
    strategy_name: str,
    final_evaluator: Evaluator,
    rows: Sequence[Example],
    seed_prompt: PromptSpec,
    best_prompt: PromptSpec,
    stage_results: tuple[ExplanationVariants, PseudoLabelResult, VariantSearchResult],
) -> ExplanationSearchSummary:
    """Compare `best_prompt` with `seed_prompt` on the test `rows`, whatever the gate decided."""
    variants, pseudo_labels, search_result = stage_results
    best_results = final_evaluator.evaluate_prompt(
        best_prompt, rows, EvaluationTags("test", "optimised")
    )
    seed_results = final_evaluator.evaluate_prompt(
        seed_prompt, rows, EvaluationTags("test", "seed")
    )
    best_results = final_evaluator.exclude_rejected(best_results)
    label_counts = Counter(example.answer for example in pseudo_labels.examples)
    return {
        "strategy": strategy_name,
        "used_likelihood": search_result.used_likelihood,
        "variants": [len(slot) - 1 for slot in variants.slots],
        "questions": len(pseudo_labels.examples),
        "silver_answers": dict(label_counts.most_common(MAX_REPORTED_SILVER_LABELS)),
        "requests": {
            "write": variants.request_count,
            "label": pseudo_labels.request_count,
            "search": search_result.request_count,
        },
        "seed": compute_metrics(seed_results),
        "optimised": compute_paired_metrics(best_results, seed_results),
        "texts": [exemplar.rationale for exemplar in best_prompt.exemplars],
    }


def _iter_question_rows(experiment: Experiment) -> Iterable[Example]:
    """Return the possible questions in the order of their keys, without erased or empty rows."""
    config = experiment.config
    if not config.data.unlabelled:
        return experiment.validation_examples
    rows_by_key = {
        row.key: row
        for source_file in fetch_sources(config.data.unlabelled, config.base_directory)
        for row in read_rows(source_file, config, is_labeled=False)
    }
    erased_rows = TombstoneFile(config.workspace_directory).read_erased_rows()
    rows = (rows_by_key[key] for key in sorted(rows_by_key) if key)
    return (row.to_example(config) for row in rows if not erased_rows.contains_row(row.inputs))


def _compute_likelihood_matrix(
    evaluator: Evaluator, space: SubsetSpace, slots: Sequence[range], budget: float
) -> FloatArray | None:
    """Return the OSLL of each variant (column) after each variant of another exemplar (row).

    It covers as many variants per exemplar as `budget` allows. The result is None if that is fewer
    than two, or if the model cannot score text.
    """
    index_pairs: list[tuple[int, int]] = []
    for variant_count in range(2, 1 + max(map(len, slots))):
        slot_pairs = permutations([slot[:variant_count] for slot in slots], 2)
        required_pairs = [pair for first, second in slot_pairs for pair in product(first, second)]
        if len(required_pairs) <= budget:
            index_pairs = required_pairs
    if not (index_pairs and evaluator.model.spec.config.capabilities.supports_text_scoring):
        return None
    rows = space.candidates
    queries = [((rows[first],), rows[second]) for first, second in index_pairs]
    completions = evaluator.score_solutions(space.template, queries, include_explanations=True)
    likelihoods = np.where(np.eye(len(rows)), 0, -np.inf)
    for index_pair, completion in zip(index_pairs, completions, strict=True):
        likelihoods[index_pair] = completion.mean_logprob
    return likelihoods
