"""Tests that the prompt length checks agree on what fits a token limit."""

import pytest

from explora.core.errors import InputError
from explora.experiment.preflight import check_exemplars_fit_context
from explora.experiment.token_budget import (
    estimate_byte_budget,
    find_length_violation,
    get_prompt_token_limit,
)
from explora.prompt.prompt import PromptSpec

from contexts import open_optimizer_context

DEFAULT_MAX_TOKENS = 32


def build_prompt(context, shot_count):
    exemplars = tuple(context.candidates.rows[:shot_count])
    return PromptSpec.from_exemplars(context.experiment.template, exemplars)


@pytest.mark.parametrize(
    ("overrides", "limit_name"),
    [
        (["search.prompt_tokens=200", "model.context_length=9000"], "search.prompt_tokens"),
        ([f"model.context_length={200 + DEFAULT_MAX_TOKENS}"], "the model's context"),
    ],
)
def test_length_violation_names_the_lower_limit(project, overrides, limit_name):
    with open_optimizer_context(project.load_config(*overrides)) as (_, context):
        experiment, model_roles = context.experiment, context.model_roles
        short_prompt, long_prompt = build_prompt(context, 1), build_prompt(context, 60)
        assert get_prompt_token_limit(model_roles.search_evaluator, short_prompt) == 200
        assert find_length_violation(experiment, model_roles, short_prompt) is None
        violation = find_length_violation(experiment, model_roles, long_prompt)
        assert violation.endswith(f"{limit_name} allows 200")


def test_context_check_rejects_only_shot_counts_that_cannot_fit(project):
    with open_optimizer_context(project.load_config("model.context_length=232")) as (_, context):
        arguments = context.experiment, context.model_roles, context.candidates.rows
        check_exemplars_fit_context(*arguments, 1)
        with pytest.raises(InputError, match="over the context length of 232"):
            check_exemplars_fit_context(*arguments, 60)


def test_byte_budget_grows_with_the_token_limit(project):
    budgets = []
    for token_limit in (200, 400):
        config = project.load_config(f"search.prompt_tokens={token_limit}")
        with open_optimizer_context(config) as (_, context):
            template, pool = context.experiment.template, context.candidates.retrieval_rows
            budgets.append(estimate_byte_budget(context.model_roles, template, pool, 10**6))
    assert 0 < budgets[0] < budgets[1]
