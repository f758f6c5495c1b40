"""Tests of the resolution of `--model` arguments."""

import pytest

from explora.commands.resolution import resolve_model
from explora.core.errors import InputError


def test_other_model_inherits_server_but_not_price(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    config = project.load_config("model.price={input: 2, output: 10}", "model.revision=7")
    other_model = resolve_model("other", config)
    assert other_model.base_url == config.model.base_url
    assert (other_model.price.input, other_model.revision) == (0, None)

    (project.directory / "cheap.yaml").write_text("name: cheap\nprice: {input: 0.1}")
    cheap_model = resolve_model("cheap.yaml", config)
    assert (cheap_model.base_url, cheap_model.price.input) == (config.model.base_url, 0.1)

    (project.directory / "local.yaml").write_text("engine: transformers\nname: local")
    assert resolve_model("local.yaml", config).base_url is None

    (project.directory / "typo.yaml").write_text("nmae: x")
    with pytest.raises(InputError, match=r"--model typo\.yaml: unknown key model\.nmae"):
        resolve_model("typo.yaml", config)
