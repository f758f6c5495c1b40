"""Upper bounds on the calls and tokens that reasoning adds to a run, for `plan`."""

from typing import NamedTuple

from explora.evaluation.model_roles import ModelRoles
from explora.experiment.experiment import Experiment
from explora.optimizers.auto.reasoning_search import (
    EXPLAINED_SHOT_COUNTS,
    EXTENDED_MAX_TOKENS,
    TEACHER_BATCH_SIZES,
)
from explora.optimizers.auto.response_modes import build_reasoning_template, build_thinking_template
from explora.optimizers.auto.vote_search import build_vote_strategy, is_vote_allowed
from explora.optimizers.rationales import MAX_RATIONALE_TOKENS
from explora.prompt.prompt import PromptSpec
from explora.prompt.template import PromptTemplate


class ReasoningBounds(NamedTuple):
    """What the prompts that reason may need, beyond those of the config's template."""

    templates: tuple[PromptTemplate, ...] = ()
    """Templates whose completion limits bound those of the prompts."""
    rationale_tokens: int = 0
    """The tokens of the generated rationales in one prompt."""
    calls_per_query: int = 1
    teacher_call_count: int = 0


def compute_reasoning_bounds(
    experiment: Experiment,
    model_roles: ModelRoles,
    published_prompt: PromptSpec | None,
    runs_auto_search: bool,
) -> ReasoningBounds:
    """Return bounds that hold for `published_prompt`, and for a full `auto` search if one runs."""
    config = experiment.config
    templates, rationale_count, calls_per_query, teacher_call_count = [], 0, 1, 0
    if published_prompt:
        calls_per_query = published_prompt.strategy.max_calls
        if published_prompt.template.response_options:
            templates.append(published_prompt.template)
            rationale_count = sum(bool(row.rationale_model) for row in published_prompt.exemplars)
    if runs_auto_search and (template := build_reasoning_template(experiment, model_roles)):
        templates += [template, template.with_optimized_fields(max_tokens=EXTENDED_MAX_TOKENS)]
        templates += filter(None, [build_thinking_template(experiment, model_roles)])
        shot_count = config.search.fixed_shot_count or max(EXPLAINED_SHOT_COUNTS)
        rationale_count = max(rationale_count, shot_count)
        teacher_call_count = sum(TEACHER_BATCH_SIZES) if config.teacher else 0
        if is_vote_allowed(config.search, published_prompt):
            calls_per_query = max(calls_per_query, build_vote_strategy(config.search).max_calls)
    rationale_tokens = rationale_count * MAX_RATIONALE_TOKENS
    return ReasoningBounds(tuple(templates), rationale_tokens, calls_per_query, teacher_call_count)
