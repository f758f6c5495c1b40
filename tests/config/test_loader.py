"""Loading configs: scalar types, overrides and error messages."""

import pytest

from explora.config import SearchConfig
from explora.config.loader import load_config
from explora.core.errors import InputError

MINIMAL_CONFIG = "data: {train: t.csv}\ntask: {inputs: text, answer: label%s}\n"


def load_config_text(tmp_path, text, *overrides):
    path = tmp_path / "job.yaml"
    path.write_text(text)
    return load_config(path, overrides)


def test_labels_stay_strings_and_paths_are_relative_to_the_file(tmp_path):
    config = load_config_text(
        tmp_path, "\ufeff" + MINIMAL_CONFIG % ", labels: [no, 007, 1.50, true]"
    )
    assert config.task.labels == ["no", "007", "1.50", "true"]
    assert config.prompt_directory == tmp_path / ".explora" / "job"


def test_overrides_are_typed_by_their_key(tmp_path):
    overrides = ["search.budget=40", "task.instruction=Say: 1 # or 2", "search.pin=[a, b]"]
    config = load_config_text(tmp_path, MINIMAL_CONFIG % "", *overrides, "model.options.eager=true")
    assert (config.search.budget, config.search.include) == (40, ["a", "b"])
    assert config.task.instruction == "Say: 1 # or 2"
    assert config.model.options == {"eager": True}


def test_only_unquoted_options_become_numbers_and_booleans(tmp_path):
    options = "{a: False, b: off, c: '123', d: 1e-5, e: 'no', f: [7, x], g: None}"
    config = load_config_text(tmp_path, MINIMAL_CONFIG % "" + f"model: {{options: {options}}}")
    expected = {
        "a": False,
        "b": False,
        "c": "123",
        "d": 1e-5,
        "e": "no",
        "f": [7, "x"],
        "g": "None",
    }
    assert config.model.options == expected
    assert load_config(config.model_dump()).model.options == expected
    assert {type(config.data.train), *map(type, config.model.options)} == {str}


def test_an_override_changes_one_aliased_section_and_keeps_strings_unparsed(tmp_path):
    aliased = MINIMAL_CONFIG % "" + "model: &m {name: small}\nfinal_model: *m"
    config = load_config_text(tmp_path, aliased, "model.name=tiny", "task.answer_pattern=[A-D]")
    assert (config.model.name, config.final_model.name) == ("tiny", "small")
    assert config.task.answer_pattern == "[A-D]"


@pytest.mark.parametrize(
    ("extra_yaml", "message"),
    [
        ("search: {budgt: 1}", "unknown key search.budgt; did you mean search.budget"),
        ("shots: 3", "did you mean search.shots"),
        ("search: {shots: 0}", "search.shots: Input should be greater"),
        ("data: {train: b}", "line 3: data is set twice"),
        ("model: {engine: openai, name: m}", "needs both name and base_url"),
        ("model: {base_url: 'http://127.0.0.1/v1'}", "base_url needs engine: openai"),
        ("model: {engine: openai, name: m, base_url: 'http://u:pw@127.0.0.1'}", "no credentials"),
        ("model: {engine: openai, name: m, base_url: 'http://127.0.0.1:80v1'}", "base_url: Port"),
        ("limits: {cost: 1}", "needs model.price"),
        ("schedule: {timezone: Mars}", "not a time zone"),
        ("name: ../up", "name: String should match"),
        ("model: [", "line"),
    ],
)
def test_invalid_settings_are_reported_with_their_key(tmp_path, extra_yaml, message):
    with pytest.raises(InputError, match=message):
        load_config_text(tmp_path, MINIMAL_CONFIG % "" + extra_yaml)


def test_a_new_search_setting_enters_the_fingerprint_only_with_a_non_default_value():
    class ExtendedSearchConfig(SearchConfig):
        new_setting: int = 1

    defaults = SearchConfig().to_dict()
    assert ExtendedSearchConfig(new_setting=1).to_dict() == defaults
    assert ExtendedSearchConfig(new_setting=2).to_dict() == defaults | {"new_setting": 2}
    assert SearchConfig(pool=20).to_dict() == defaults | {"pool": 20}
