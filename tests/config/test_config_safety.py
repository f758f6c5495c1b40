"""Configs that are rejected because they expand without bound or contain a secret."""

import pytest

from explora.config.loader import load_config
from explora.core.errors import InputError


def build_alias_bomb(first_value, item_template):
    lines = [
        f"a{level}: &a{level} {item_template.format(', '.join([f'*a{level - 1}'] * 9))}"
        for level in range(1, 30)
    ]
    return "\n".join([f"a0: &a0 {first_value}", *lines])


@pytest.mark.parametrize(
    "text",
    [
        build_alias_bomb("[x]", "[{}]"),
        build_alias_bomb("{x: y}", "{{<<: [{}]}}"),
        "a: &a [*a]",
        f"a: &a {'x' * 500_000}\nb: [{'*a,' * 1000}]",
        "a: " + "[" * 900 + "]" * 900,
        "a0: &a0 x\n"
        + "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(300)),
    ],
    ids=["lists", "merges", "self-reference", "long text", "deep", "deep by aliases"],
)
def test_config_with_unbounded_expansion_is_rejected(tmp_path, text):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=r"c\.yaml.*(too large|too deeply)"):
        load_config(path)


def test_override_with_unbounded_expansion_is_rejected(project):
    with pytest.raises(InputError, match="too large"):
        project.load_config(
            "model.options={" + build_alias_bomb("[x]", "[{}]").replace("\n", ", ") + "}"
        )


@pytest.mark.parametrize(
    "options",
    [
        "{api_key: abc}",
        "{token: abc}",
        "{accessToken: abc}",
        "{clientSecret: abc}",
        "{openai_key: 12345}",
        "{auth: abc}",
        "{extra_headers: {Authorization: abc}}",
        "{headers: [{x-api-key: abc}]}",
        "{user: sk-0123456789}",
        "{note: from-the-environment}",
    ],
)
def test_api_key_in_model_options_is_rejected_and_not_echoed(project, monkeypatch, options):
    monkeypatch.setenv("OPENAI_API_KEY", "from-the-environment")
    with pytest.raises(InputError, match=r"options\.\S+ looks like a key") as raised:
        project.load_config(f"model.options={options}")
    assert not {"abc", "sk-0123456789", "from-the-environment"} & set(str(raised.value).split())


def test_model_options_with_key_like_names_are_accepted(project):
    options = "{max_tokens: 5, eos_token: x, tokenizer: y, prompt_cache_key: z, token: false}"
    assert len(project.load_config(f"model.options={options}").model.options) == 5
