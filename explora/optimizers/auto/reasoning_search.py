"""The part of `auto` that decides whether and how the model reasons before it answers.

It adds up to three kinds of candidates to the pool: zero-shot reasoning, exemplars with generated
rationales, and a local model's thinking. Reasoning takes many tokens and seldom improves a
classification, so there a candidate must first pass a sequential screening test on a few rows.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import batched
from statistics import fmean

import numpy as np

from explora.core.example import Example
from explora.evaluation.records import EvaluationTags, ExampleResult
from explora.optimizers.auto.candidate_pool import CandidatePool
from explora.optimizers.auto.response_modes import build_base_template
from explora.optimizers.auto.search_space import SearchSpace
from explora.optimizers.base import OptimizerContext
from explora.parsing.normalization import tokenize_words
from explora.prompt.prompt import PromptSpec
from explora.prompt.template import PromptTemplate
from explora.scoring.macro_f1 import interleave_by_label

MIN_REASONING_SEARCH_CALLS = 8
MIN_LEADER_LOSS = 0.04
"""If the best prompt's loss is lower, reasoning cannot gain enough to justify its cost."""
INITIAL_EXAMPLE_COUNT = 12
"""A new kind of candidate is evaluated on this many examples before the bandit decides."""
DECISION_PROBABILITY = 0.9
COMPARISON_ROUND_CALLS = 48

# Completion limits.
MAX_TRUNCATED_FRACTION = 0.2
TRUNCATION_RETRY_COUNT = 2
EXTENDED_MAX_TOKENS = 2048

# Generated rationales.
EXPLAINED_SHOT_COUNTS = (4, 2, 8)
"""The first is evaluated at once, and the others if the bandit selects them."""
MIN_RATIONALE_COUNT = 2
GENERATION_BATCH_SIZE = 8
MAX_GENERATION_BATCHES = 4
TEACHER_BATCH_SIZES = (4, 12)

# The screening test.
MIN_SCREENING_CALLS = 20
SCREENING_BATCH_SIZES = ((3, 0), (2, 4), (4, 8), (6, 12))
"""For each round, how many more of the best prompt's failures and successes are evaluated."""
MIN_USEFUL_GAIN = 0.03
# Thresholds on the probability of such a gain.
ACCEPTANCE_PROBABILITY = 0.95
FINAL_ACCEPTANCE_PROBABILITY = 0.7
REJECTION_PROBABILITY = 0.1
MIN_PROBABILITY_OVER_TOKEN_BUDGET = 0.65
SCREENING_TOKEN_FRACTION = 0.15
"""The token budget of the screening tests, relative to the tokens that the search has used."""
MIN_CLASSIFIER_ADVANTAGE = 0.1
"""That budget applies if the classifier exceeds the majority label's accuracy by this much."""
MIN_GAIN_OVER_BARE_EXEMPLARS = 0.15
POSTERIOR_SAMPLE_COUNT = 2000


class ReasoningSearch:
    """Adds reasoning candidates to `pool`, which must have been evaluated."""

    def __init__(
        self, context: OptimizerContext, search_space: SearchSpace, pool: CandidatePool
    ) -> None:
        self._context = context
        self._search_space = search_space
        self._pool = pool
        self._reserved_calls = 0
        self._token_limit = math.inf

    def run(self, max_calls: int) -> None:
        """Add and evaluate the candidates within `max_calls`, which includes teacher calls."""
        search_space, pool = self._search_space, self._pool
        self._reserved_calls = max(pool.remaining_budget - max_calls, 0)
        zero_shot_prompt = search_space.zero_shot_reasoning_prompt
        needs_screening = not search_space.expects_reasoning
        min_calls = MIN_SCREENING_CALLS if needs_screening else MIN_REASONING_SEARCH_CALLS
        if not zero_shot_prompt or self._remaining_calls < min_calls or not self._has_headroom():
            return
        token_budget = math.inf
        if needs_screening and self._is_classifier_informative():
            if self._remaining_calls < sum(map(sum, SCREENING_BATCH_SIZES)) + INITIAL_EXAMPLE_COUNT:
                return  # an unlikely gain does not justify an incomplete test
            token_budget = SCREENING_TOKEN_FRACTION * pool.token_count
        final_token_limit = pool.token_count + token_budget

        self._token_limit = pool.token_count + token_budget / 2  # the rest is for rationales
        is_promising = not needs_screening or self._screen_prompt(zero_shot_prompt)
        self._token_limit = final_token_limit
        if extended_prompt := self._extend_token_limit(zero_shot_prompt):
            pool.eliminate_prompt(zero_shot_prompt)
            zero_shot_prompt = extended_prompt
            is_promising = not needs_screening or self._screen_prompt(zero_shot_prompt)
        if is_promising:
            self._token_limit = math.inf
            self._add_prompts([zero_shot_prompt])

        for rows in self._generate_rationale_sets(zero_shot_prompt):
            prompts = self._build_explained_prompts(zero_shot_prompt.template, rows)
            if prompts and (is_promising or self._screen_explained_prompt(prompts[0])):
                self._add_prompts(prompts)

        thinking_prompt = search_space.thinking_prompt
        if thinking_prompt and (not needs_screening or self._screen_prompt(thinking_prompt)):
            self._add_prompts([thinking_prompt])
        self._compare_with_direct_answers()

    @property
    def _remaining_calls(self) -> int:
        return max(self._pool.remaining_budget - self._reserved_calls, 0)

    def _count_affordable_calls(self, prompt: PromptSpec, length_factor: float = 1) -> int:
        """Return how many more calls, `length_factor` times as long as those of `prompt`, fit."""
        results = self._pool.get_results(prompt)
        if self._token_limit == math.inf or not results:
            return self._remaining_calls
        tokens_per_call = length_factor * max(fmean(result.token_count for result in results), 1)
        call_count = int((self._token_limit - self._pool.token_count) / tokens_per_call)
        return min(max(call_count, 0), self._remaining_calls)

    def _has_headroom(self) -> bool:
        ranking = self._pool.rank_prompts()
        return bool(ranking) and ranking[0].loss >= MIN_LEADER_LOSS

    def _is_classifier_informative(self) -> bool:
        """Return whether the labels follow from surface features, which take no reasoning."""
        if (classifier := self._context.classifier_baseline) is None:
            return False
        examples = self._search_space.examples
        answers = classifier.predict_confident([row.inputs for row in examples], examples)
        losses = self._context.model_roles.search_evaluator.scorer.compute_losses(
            list(zip(answers, examples, strict=True))
        )
        majority_accuracy = max(Counter(row.answer for row in examples).values()) / len(examples)
        return 1 - fmean(losses) >= majority_accuracy + MIN_CLASSIFIER_ADVANTAGE

    def _add_prompts(self, prompts: Sequence[PromptSpec]) -> None:
        """Add `prompts` to the pool, and give the first its initial examples."""
        pool, prompts = self._pool, list(filter(self._search_space.has_valid_shot_count, prompts))
        pool.add_candidates(map(self._search_space.build_candidate, prompts))
        if prompts:
            pool.run_prompt(prompts[0], INITIAL_EXAMPLE_COUNT, self._remaining_calls)

    def _compare_with_direct_answers(self) -> None:
        """Resolve a close comparison now, since later phases improve only the leading prompt."""
        for _ in range(self._remaining_calls // COMPARISON_ROUND_CALLS):
            probability = self._pool.estimate_reasoning_advantage()
            if probability is None or max(probability, 1 - probability) > DECISION_PROBABILITY:
                return
            self._pool.run_mode_comparison(COMPARISON_ROUND_CALLS)

    def _screen_prompt(self, prompt: PromptSpec) -> bool:
        """Return whether `prompt` probably beats the best prompt, by a sequential test.

        The rows are stratified by the best prompt's outcome, with its failures first: a prompt that
        corrects none of them is useless.
        """
        leader, leader_loss, _ = self._pool.rank_prompts()[0]
        # The bandit starts on the first examples, which must not be those that passed this test.
        leader_results = self._pool.get_results(leader)[::-1]
        failures = [result.example for result in leader_results if result.loss > leader_loss]
        successes = [result.example for result in leader_results if result.loss <= leader_loss]
        failure_count = success_count = 0
        probability, may_exceed_token_budget = 0.0, False
        for new_failure_count, new_success_count in SCREENING_BATCH_SIZES:
            rows = [
                *failures[failure_count : failure_count + new_failure_count],
                *successes[success_count : success_count + new_success_count],
            ]
            if not (failures and 0 < len(rows) <= self._remaining_calls):
                break
            if len(rows) > self._count_affordable_calls(prompt) and not may_exceed_token_budget:
                return False
            failure_count += new_failure_count
            success_count += new_success_count
            self._pool.evaluate_items([(prompt, row) for row in rows])
            results = self._pool.get_results(prompt)
            if not any(map(_contains_reasoning, results)):
                return False
            gains = _sample_gains(results, failures, leader_loss, self._context.rng)
            probability = float((gains > MIN_USEFUL_GAIN).mean())
            has_no_errors = not any(result.loss for result in results)
            if probability < REJECTION_PROBABILITY and not has_no_errors:
                return False
            if probability > ACCEPTANCE_PROBABILITY and success_count:
                return True
            may_exceed_token_budget = (
                has_no_errors or probability > MIN_PROBABILITY_OVER_TOKEN_BUDGET
            )
        return probability > FINAL_ACCEPTANCE_PROBABILITY

    def _screen_explained_prompt(self, prompt: PromptSpec) -> bool:
        """Return whether `prompt` passes the screening test because of its rationales.

        Its choice of exemplars may be the cause instead. The direct prompt with those exemplars is
        then added to the pool.
        """
        if not self._screen_prompt(prompt):
            return False
        context, pool = self._context, self._pool
        exemplars = context.candidates.find_exemplars([row.id for row in prompt.exemplars])
        template = build_base_template(context.experiment, context.model_roles)
        direct_prompt = PromptSpec.from_exemplars(template, exemplars or ())
        losses = {result.example: result.loss for result in pool.get_results(prompt)}
        rows = list(losses)[: self._remaining_calls]
        results = pool.evaluate_items([(direct_prompt, row) for row in rows])
        gains = [result.loss - losses[result.example] for result in results]
        if not gains or fmean(gains) >= MIN_GAIN_OVER_BARE_EXEMPLARS:
            return True
        self._add_prompts([direct_prompt])
        return False

    def _extend_token_limit(self, prompt: PromptSpec) -> PromptSpec | None:
        """Return `prompt` with a higher completion limit, if truncated responses then finish."""
        results = self._pool.get_results(prompt)
        rows = [row.example for row in results if row.loss and row.completions[0].truncated]
        evaluator = self._context.model_roles.search_evaluator
        length_factor = (
            EXTENDED_MAX_TOKENS / evaluator.get_sampling_params(prompt.template).max_tokens
        )
        if (
            len(rows) <= MAX_TRUNCATED_FRACTION * len(results)
            or evaluator.model.spec.config.max_tokens
            or length_factor <= 1
            or self._count_affordable_calls(prompt, length_factor) < TRUNCATION_RETRY_COUNT
        ):
            return None
        template = prompt.template.with_optimized_fields(max_tokens=EXTENDED_MAX_TOKENS)
        if not (extended_prompt := self._search_space.build_zero_shot_prompt(template)):
            return None
        retries = self._pool.evaluate_items(
            [(extended_prompt, row) for row in rows[:TRUNCATION_RETRY_COUNT]]
        )
        has_finished = any(
            retry.answer is not None and not retry.completions[0].truncated for retry in retries
        )
        return extended_prompt if has_finished else None

    def _generate_rationale_sets(self, zero_shot_prompt: PromptSpec) -> list[list[Example]]:
        """Return the rows with rationales, grouped by the model that wrote them."""
        pool = self._pool
        shot_count = self._list_shot_counts()[0]
        self._query_teacher(zero_shot_prompt)
        # A model that ignores the request to reason writes no rationale on other rows either.
        if any(map(_contains_reasoning, pool.get_results(zero_shot_prompt))):
            max_calls = min(
                self._count_affordable_calls(zero_shot_prompt),
                self._remaining_calls // 2,
                MAX_GENERATION_BATCHES * max(GENERATION_BATCH_SIZE, shot_count),
            )
            if max_calls >= MIN_RATIONALE_COUNT:
                generate_rationales(
                    self._search_space, pool, zero_shot_prompt, shot_count, max_calls
                )
        rows_by_model: dict[str | None, list[Example]] = {}
        for row in pool.rationales.rows:
            rows_by_model.setdefault(row.rationale_model, []).append(row)
        return list(rows_by_model.values())

    def _query_teacher(self, zero_shot_prompt: PromptSpec) -> None:
        """Let a configured teacher answer candidate rows, and harvest its rationales."""
        experiment, model_roles = self._context.experiment, self._context.model_roles
        if not experiment.config.teacher:
            return
        pool, teacher = self._pool, model_roles.teacher_evaluator
        teacher_config = teacher.model.spec.config
        prompt = PromptSpec.from_exemplars(experiment.teacher_template, ())
        # The last rows, since the first ones also serve as search examples.
        rows = _list_unexplained_rows(self._search_space, pool, zero_shot_prompt)[::-1]
        for batch_size in TEACHER_BATCH_SIZES:
            if 2 * batch_size > self._count_affordable_calls(zero_shot_prompt):
                break
            # A remote teacher needs no memory here, so the search model stays loaded.
            if not teacher_config.capabilities.is_remote:
                teacher.unload_other_models()
            batch, rows = rows[:batch_size], rows[batch_size:]
            results = teacher.evaluate_prompt(prompt, batch, EvaluationTags("write", "teacher"))
            pool.remaining_budget -= len(batch)
            pool.token_count += sum(result.token_count for result in results)
            previous_count = len(pool.rationales.rows)
            pool.rationales.harvest_results(results, teacher_config.name)
            if len(pool.rationales.rows) == previous_count:
                break
        model_roles.search_evaluator.unload_other_models()

    def _list_shot_counts(self) -> Sequence[int]:
        """Return the numbers of exemplars with generated rationales that follow the pins."""
        if fixed_shot_count := self._context.search_config.fixed_shot_count:
            return [fixed_shot_count - len(self._context.candidates.pinned_ids)]
        return EXPLAINED_SHOT_COUNTS

    def _build_explained_prompts(
        self, template: PromptTemplate, rows: Sequence[Example]
    ) -> list[PromptSpec]:
        """Return the prompts of the pins and the first `rows`, balanced by label, that fit."""
        if len(rows) < min(MIN_RATIONALE_COUNT, *self._list_shot_counts()):
            return []
        search_space, pins = self._search_space, self._context.candidates.pinned_exemplars
        rows = interleave_by_label(rows, template.answer_format)
        prompts = dict.fromkeys(
            PromptSpec.from_exemplars(template, (*pins, *rows[:shot_count]))
            for shot_count in self._list_shot_counts()
        )
        return [
            prompt
            for prompt in prompts
            if search_space.has_valid_shot_count(prompt)
            and search_space.length_filter.apply_byte_budget(prompt)
        ]


def generate_rationales(
    search_space: SearchSpace,
    pool: CandidatePool,
    prompt: PromptSpec,
    target_count: int,
    max_calls: int,
) -> int:
    """Run `prompt` on candidate rows until `pool` has `target_count` rationales.

    Return the number of calls, which is at most `max_calls`.
    """
    initial_budget = pool.remaining_budget
    rows = _list_unexplained_rows(search_space, pool, prompt)[: min(max_calls, initial_budget)]
    batch_size = max(math.ceil(len(rows) / MAX_GENERATION_BATCHES), GENERATION_BATCH_SIZE)
    for batch in batched(rows, batch_size, strict=False):
        if len(pool.rationales.rows) >= target_count:
            break
        pool.evaluate_items([(prompt, row) for row in batch])
    return initial_budget - pool.remaining_budget


def _list_unexplained_rows(
    search_space: SearchSpace, pool: CandidatePool, prompt: PromptSpec
) -> list[Example]:
    """Return the candidate rows without a rationale that `prompt` has not answered."""
    answered_rows = [result.example for result in pool.get_results(prompt)]
    excluded_ids = {row.id for row in (*answered_rows, *pool.rationales.rows)}
    return [row for row in search_space.queryable_rows if row.id not in excluded_ids]


def _contains_reasoning(result: ExampleResult) -> bool:
    """Return whether the response has more words than its answer and an answer marker."""
    answer_word_count = len(tokenize_words(result.answer or ""))
    return len(tokenize_words(result.completions[0].text)) > answer_word_count + 1


def _sample_gains(
    results: Sequence[ExampleResult],
    failures: Sequence[Example],
    baseline_loss: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Sample the accuracy gain over a baseline that fails on `failures` and on no other row.

    The loss in each of the two strata has a uniform prior.
    """

    def sample_loss(is_failure: bool) -> np.ndarray:
        losses = [result.loss for result in results if (result.example in failures) == is_failure]
        return rng.beta(1 + sum(losses), 1 + len(losses) - sum(losses), POSTERIOR_SAMPLE_COUNT)

    loss = baseline_loss * sample_loss(True) + (1 - baseline_loss) * sample_loss(False)
    return np.asarray(baseline_loss - loss)
