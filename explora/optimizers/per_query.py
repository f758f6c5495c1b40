"""Optimizers whose prompts select exemplars for each query: kNN, MMR and PromptPG.

kNN and maximal marginal relevance (MMR) retrieve by similarity. PromptPG (Lu et al., 2023) trains
a selection policy over a few candidates with REINFORCE.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from explora.config import Config, SearchConfig
from explora.config.model import LOGPROBS_REQUIRED_MESSAGE
from explora.core.example import Example
from explora.optimizers.base import (
    OptimizationResult,
    Optimizer,
    OptimizerContext,
    check_retrieval_allowed,
)
from explora.prompt.prompt import PromptSpec
from explora.retrieval.embedding_backends import Vectors
from explora.retrieval.knn_selector import BertScoreSimilarity, KnnSelector, PairSimilarity

POLICY_CANDIDATE_COUNT = 20
MAX_TRAINING_QUESTIONS = 160
BATCH_SIZE = 20
PROJECTION_DIMENSION = 128
LEARNING_RATE = 0.01  # ten times the paper's rate, since the budget allows far fewer steps

RewardFunction = Callable[[Sequence[int], list[list[int]]], list[float]]
"""Maps question indices, and the candidates sampled for each, to rewards from -1 to 1."""


@dataclass(frozen=True)
class KnnOptimizerFactory:
    """A factory of optimizers that retrieve by similarity; with `mmr_lambda` < 1, by MMR."""

    kind: str
    mmr_lambda: float

    def build_optimizer(self) -> Optimizer:
        """Return the optimizer that retrieves from all candidates."""

        def optimize_prompt(context: OptimizerContext) -> OptimizationResult:
            prompt = self._build_prompt(context, context.candidates.rows, uses_all_candidates=True)
            return OptimizationResult([prompt])

        return Optimizer(
            optimize_prompt,
            config_checks=(_check_similarity_supported, check_retrieval_allowed),
            count_retrieval_calls=self._count_retrieval_calls,
        )

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Return the optimizer that retrieves from the exemplars of `optimizer`'s best prompts."""

        def optimize_prompt(context: OptimizerContext) -> OptimizationResult:
            result = optimizer.optimize(context)
            pool = (row for ranked in result.ranked_prompts for row in ranked.prompt.exemplars)
            prompt = self._build_prompt(context, pool, uses_all_candidates=False)
            return replace(result, prompts=[prompt])

        return Optimizer(
            optimize_prompt,
            inference_strategy=optimizer.inference_strategy,
            config_checks=(
                *optimizer.config_checks,
                _check_similarity_supported,
                check_retrieval_allowed,
            ),
            uses_budget=optimizer.uses_budget,
            count_retrieval_calls=self._count_retrieval_calls,
        )

    def _build_prompt(
        self, context: OptimizerContext, pool: Iterable[Example], uses_all_candidates: bool
    ) -> PromptSpec:
        experiment, search_config = context.experiment, context.search_config
        pins = context.candidates.pinned_exemplars
        exemplars = tuple(dict.fromkeys([*pins, *pool]))
        embeddings = np.pad(context.embed_examples(exemplars), ((0, 0), (0, 1)))  # zero bias
        similarity: PairSimilarity | None = None
        if search_config.similarity == "bertscore":
            similarity = BertScoreSimilarity(experiment.embedder)
        elif search_config.similarity == "likelihood":
            similarity = context.model_roles.create_likelihood_similarity(experiment.template)
        selector = KnnSelector(
            self.kind,
            exemplars,
            embeddings,
            experiment.embedder,
            shots=search_config.shots,
            pinned_count=len(pins),
            mmr_lambda=self.mmr_lambda,
            uses_all_candidates=uses_all_candidates,
            similarity=similarity,
            rerank_count=_get_rerank_count(search_config) if similarity else None,
        )
        return PromptSpec(experiment.template, (selector,))

    def _count_retrieval_calls(self, search_config: SearchConfig) -> int:
        if search_config.similarity != "likelihood":
            return 0
        pass_count = search_config.shots if self.mmr_lambda < 1 else 1
        return _get_rerank_count(search_config) * pass_count


def train_policy(
    candidate_embeddings: Vectors,
    question_embeddings: Vectors,
    shot_count: int,
    compute_rewards: RewardFunction,
    budget: int,
    seed: int,
) -> Vectors:
    """Train PromptPG's policy on `budget` rewards.

    Return one row of weights per candidate. Its dot product with a question's embedding, with 1
    appended, is the candidate's score.
    """
    import torch

    generator = torch.Generator().manual_seed(seed)
    candidates, questions = (
        torch.tensor(np.c_[embeddings, np.ones(len(embeddings))]).float()
        for embeddings in (candidate_embeddings, question_embeddings)
    )
    dimension = questions.shape[1]
    projection = torch.randn(dimension, PROJECTION_DIMENSION, generator=generator) / dimension**0.5
    adam = torch.optim.Adam([projection.requires_grad_()], LEARNING_RATE)
    remaining_budget = budget
    while remaining_budget > 0 and shot_count:
        epoch = torch.randperm(len(questions), generator=generator)[:remaining_budget]
        for batch in torch.split(epoch, BATCH_SIZE):
            logits = (questions[batch] @ projection) @ (candidates @ projection).T
            log_policy = logits.log_softmax(dim=1)
            probabilities = log_policy.detach().exp() + 1e-9
            actions = torch.multinomial(probabilities, shot_count, generator=generator)
            rewards = torch.tensor(compute_rewards(batch.tolist(), actions.tolist()))
            adam.zero_grad()
            loss = -(rewards * log_policy.gather(1, actions).sum(dim=1)).sum()
            loss.backward()
            adam.step()
            remaining_budget -= len(batch)
    return np.asarray((candidates @ projection @ projection.T).detach())


def _run_promptpg(context: OptimizerContext) -> OptimizationResult:
    experiment, candidates = context.experiment, context.candidates
    examples, pin_count = experiment.search_examples, len(candidates.pinned_exemplars)
    pool_indices = context.rng.permutation(candidates.unpinned_indices).tolist()
    pool_indices = pool_indices[: max(POLICY_CANDIDATE_COUNT, context.unpinned_shot_count)]
    pool = [candidates.sampled_rows[index] for index in pool_indices]

    def compute_rewards(example_indices: Sequence[int], actions: list[list[int]]) -> list[float]:
        items = []
        for example_index, action in zip(example_indices, actions, strict=True):
            prompt = context.build_prompt_with_pins(pool_indices[i] for i in reversed(action))
            items.append((prompt, examples[example_index]))
        losses = {result.example: result.loss for result in context.evaluate_round(items)}
        return [1 - 2 * losses.get(example, 0.5) for _, example in items]

    weights = train_policy(
        context.embed_examples(pool),
        context.embed_examples(examples[:MAX_TRAINING_QUESTIONS]),
        context.unpinned_shot_count,
        compute_rewards,
        context.budget,
        context.search_config.seed,
    )
    is_accepted = [row.id not in context.model_roles.rejected_candidates.reasons for row in pool]
    selector = KnnSelector(
        "promptpg",
        (*candidates.pinned_exemplars, *compress(pool, is_accepted)),
        np.pad(weights[is_accepted], ((pin_count, 0), (0, 0))),
        experiment.embedder,
        shots=context.search_config.shots,
        pinned_count=pin_count,
    )
    return OptimizationResult([PromptSpec(experiment.template, (selector,))])


def _get_rerank_count(search_config: SearchConfig) -> int:
    return max(search_config.neighbours, search_config.shots)


def _check_similarity_supported(config: Config) -> str | None:
    can_score_text = any(
        model and model.capabilities.supports_text_scoring
        for model in (config.model, config.final_model)
    )
    if config.search.similarity == "likelihood" and not can_score_text:
        return f"search.similarity: likelihood {LOGPROBS_REQUIRED_MESSAGE}"
    return None


KNN = KnnOptimizerFactory("knn", mmr_lambda=1.0)
MMR = KnnOptimizerFactory("mmr", mmr_lambda=0.5)
PROMPTPG = Optimizer(_run_promptpg, config_checks=(check_retrieval_allowed,), uses_budget=True)
