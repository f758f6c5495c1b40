"""The adapter that runs a pure `Search` over indices as an `Optimizer` over static prompts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from explora.core.example import Example, Exemplars
from explora.evaluation.metrics import build_label_predictions
from explora.evaluation.records import ExampleResult
from explora.evaluation.request_failures import RejectedCandidates
from explora.optimizers.base import (
    OptimizationResult,
    Optimizer,
    OptimizerContext,
    RankedPrompt,
    RoundEvaluator,
)
from explora.parsing.normalization import normalize_answer
from explora.prompt.prompt import PromptSpec
from explora.prompt.template import PromptTemplate
from explora.retrieval.embedding_backends import Vectors
from explora.scoring.macro_f1 import ConfusionCounts, assign_strata
from explora.scoring.scorer import Scorer
from explora.search import RankedSubset, RowFeatures, Search, SearchProblem, Subset, SubsetOutcome
from explora.search.exemplar_sensitivity import has_low_exemplar_sensitivity

MAX_RANKED_PROMPTS = 10
RERANK_BUDGET_FRACTION = 0.3
MAX_RERANK_FINALISTS = 4
MIN_RERANK_EXAMPLES = 20


class SubsetSpace:
    """The mapping between a search's indices and static prompts of `candidates` on `examples`."""

    def __init__(
        self, template: PromptTemplate, candidates: Sequence[Example], examples: Sequence[Example]
    ) -> None:
        self.template = template
        self.candidates = candidates
        self.examples = examples
        self._index_by_candidate = {candidate: index for index, candidate in enumerate(candidates)}
        self._index_by_example_id = {example.id: index for index, example in enumerate(examples)}

    def build_prompt(self, subset: Sequence[int]) -> PromptSpec:
        """Return the static prompt that shows the candidates at the indices in `subset`."""
        exemplars = tuple(self.candidates[index] for index in subset)
        return PromptSpec.from_exemplars(self.template, exemplars)

    def encode_subset(self, exemplars: Exemplars) -> Subset:
        """Return the candidate indices of `exemplars`."""
        return tuple(self._index_by_candidate[exemplar] for exemplar in exemplars)

    def encode_outcome(self, example_result: ExampleResult) -> SubsetOutcome:
        """Return `example_result` in terms of indices, with its answer normalized."""
        return SubsetOutcome(
            self.encode_subset(example_result.exemplars),
            self._index_by_example_id[example_result.example.id],
            example_result.loss,
            example_result.answer and normalize_answer(example_result.answer),
        )

    def run_search(
        self,
        search: Search,
        evaluate_round: RoundEvaluator,
        rejected_candidates: RejectedCandidates | None = None,
    ) -> list[ExampleResult]:
        """Run `search` to completion and return all results.

        After each round, the rows in `rejected_candidates` are excluded from the search.
        """
        all_results: list[ExampleResult] = []
        while pairs := search.ask():
            subsets = {subset for subset, _ in pairs}
            prompts = {subset: self.build_prompt(subset) for subset in subsets}
            results = evaluate_round(
                [(prompts[subset], self.examples[index]) for subset, index in pairs]
            )
            all_results += results
            search.tell(map(self.encode_outcome, results))
            if rejected_candidates and rejected_candidates.reasons:
                search.exclude_candidates(
                    index
                    for index, candidate in enumerate(self.candidates)
                    if candidate.id in rejected_candidates.reasons
                )
        return all_results

    def build_ranked_prompts(self, ranking: Sequence[RankedSubset]) -> list[RankedPrompt]:
        """Return the prompts of the first `MAX_RANKED_PROMPTS` evaluated subsets in `ranking`."""
        evaluated = [ranked for ranked in ranking if ranked.example_count]
        return [
            RankedPrompt(self.build_prompt(subset), loss, example_count)
            for subset, loss, example_count in evaluated[:MAX_RANKED_PROMPTS]
        ]


def build_subset_optimizer(
    search_class: type[Search], supports_incremental: bool = True
) -> Optimizer:
    """Return the optimizer that runs `search_class` for a static prompt of `search.shots`."""

    def optimize_prompt(context: OptimizerContext) -> OptimizationResult:
        rerank_budget = compute_rerank_budget(context)
        template, search_budget = context.experiment.template, context.budget - rerank_budget
        result = search_subsets(search_class, context, template, context.slots, search_budget)
        ranking = rerank_by_macro_f1(context, result.ranked_prompts, rerank_budget)
        prompts = [ranked.prompt for ranked in ranking]
        return replace(result, prompts=prompts, ranked_prompts=ranking)

    return Optimizer(
        optimize_prompt,
        uses_budget=True,
        returns_ranking=True,
        supports_incremental=supports_incremental,
    )


def search_subsets(
    search_class: type[Search],
    context: OptimizerContext,
    template: PromptTemplate,
    slots: Sequence[Sequence[int]],
    budget: int,
    round_count: int = SearchProblem.round_count,
) -> OptimizationResult:
    """Run `search_class` on `slots`, which index `context.candidates.sampled_rows`."""
    scorer = context.model_roles.search_evaluator.scorer
    candidates, examples = context.candidates.sampled_rows, context.experiment.search_examples
    example_embeddings = (
        context.embed_examples(examples) if search_class.needs_example_embeddings else None
    )
    problem = SearchProblem(
        slots=slots,
        candidates=build_row_features(candidates, scorer, context.sample_embeddings),
        examples=build_row_features(examples, scorer, example_embeddings),
        budget=budget,
        seed=context.search_config.seed,
        round_count=round_count,
    )
    search, space = search_class(problem), SubsetSpace(template, candidates, examples)
    rejected_candidates = context.model_roles.rejected_candidates
    example_results = space.run_search(search, context.evaluate_round, rejected_candidates)
    ranking = space.build_ranked_prompts(search.rank_subsets())
    return OptimizationResult(
        prompts=[ranked.prompt for ranked in ranking],
        ranked_prompts=ranking,
        example_results=example_results,
        low_exemplar_sensitivity=has_low_exemplar_sensitivity(problem, search.outcomes),
    )


def build_row_features(
    examples: Sequence[Example], scorer: Scorer, embeddings: Vectors | None = None
) -> RowFeatures:
    """Describe `examples` for a search. Omit `embeddings` if the search does not read them."""
    if embeddings is None:
        embeddings = np.empty((len(examples), 0), np.float32)
    gold_answers = [normalize_answer(scorer.parse_gold(example)) for example in examples]
    return RowFeatures(embeddings, gold_answers, [example.character_count for example in examples])


def compute_rerank_budget(context: OptimizerContext) -> int:
    """Return the calls to reserve for `rerank_by_macro_f1`: 0 unless that is the objective."""
    if not context.experiment.config.task.uses_macro_f1:
        return 0
    return int(RERANK_BUDGET_FRACTION * context.budget)


def rerank_by_macro_f1(
    context: OptimizerContext, ranked_prompts: Sequence[RankedPrompt], max_calls: int
) -> list[RankedPrompt]:
    """Evaluate the first `ranked_prompts` on shared examples, and return those by macro-F1.

    Macro-F1 is not a mean of per-example losses. A search on label-balanced examples optimizes only
    recall, so this step accounts for precision. If `max_calls` does not suffice for two prompts,
    the ranking is returned unchanged.
    """
    experiment, answer_format = context.experiment, context.experiment.template.answer_format
    finalist_count = min(MAX_RERANK_FINALISTS, max_calls // MIN_RERANK_EXAMPLES)
    finalists = [ranked.prompt for ranked in ranked_prompts[:finalist_count]]
    if len(finalists) < 2:
        return list(ranked_prompts)
    examples = experiment.search_examples[: max_calls // len(finalists)]
    all_results = context.evaluate_round(
        [(prompt, row) for prompt in finalists for row in examples]
    )
    # The weights restore the label distribution of the validation split.
    strata = assign_strata(experiment.validation_examples, answer_format)
    split_counts = Counter(strata.values())
    sample_counts = Counter(strata[example] for example in examples)
    weights = {stratum: split_counts[stratum] / count for stratum, count in sample_counts.items()}
    ranking = []
    for prompt in finalists:
        results = [result for result in all_results if result.prompt == prompt]
        predictions = build_label_predictions(results, answer_format)
        weighted_predictions = [
            prediction._replace(weight=weights[strata[result.example]])
            for prediction, result in zip(predictions, results, strict=True)
        ]
        macro_f1 = ConfusionCounts(weighted_predictions).macro_f1
        ranking.append(RankedPrompt(prompt, 1 - macro_f1, len(results)))
    return sorted(ranking, key=lambda ranked: ranked.loss)
