"""Tests of parsing the `overrides` parameter of a flow."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from explora.core.errors import InputError
from explora.flows.parameters import split_overrides


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("--set data.max_shrink=1", ["data.max_shrink=1"]),
        (" workspace=/w --set a.b=1\n--set=c=", ["workspace=/w", "a.b=1", "c="]),
        (
            "task.instruction=It's the user's turn k=1",
            ["task.instruction=It's the user's turn", "k=1"],
        ),
        ("""a="it's x=1" --set 'b=c d' e='f g'""", ["a=it's x=1", "b=c d", "e=f g"]),
        ('search.pin=["a, b", c]', ['search.pin=["a, b", c]']),
    ],
)
def test_split_overrides_handles_set_flags_spaces_and_quotes(text, expected):
    assert split_overrides(text) == expected


@given(st.lists(st.text("ab '\"\\=-\n$é").map("task.instruction={}".format)))
def test_split_overrides_inverts_shlex_join(overrides):
    assert split_overrides(shlex.join(overrides)) == overrides


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a='the user's words'", "put it in double quotes"),
        ("budget 400", "cannot read budget 400; write key=value"),
        ("a=1 --force", "turn on the run's parameter force"),
    ],
)
def test_invalid_overrides_raise_error_with_remedy(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        split_overrides(text)


def test_load_config_accepts_override_with_set_flag(project):
    assert project.load_config("--set data.max_shrink=1").data.max_shrink == 1
