"""Tests of the id and the defaults that are resolved for a local model."""

import pytest

from explora._util.hashing import compute_digest

from engine_helpers import render_prompt, resolve_spec_with_template


@pytest.mark.parametrize(
    ("template", "expected_prompt", "keeps_model_id"),
    [
        ("{{ strftime_now('%d %B %Y') }}", "26 July 2024", False),
        (
            "{% if not date_string is defined %}{% set date_string = strftime_now('%d') %}"
            "{% endif %}{{ date_string }}",
            "26 Jul 2024",
            True,
        ),
        ("{{ messages[0].content }}", "hello", True),
    ],
)
def test_chat_template_gets_a_fixed_date(tmp_path, template, expected_prompt, keeps_model_id):
    spec = resolve_spec_with_template(tmp_path, template)
    assert render_prompt(spec) == expected_prompt
    id_without_date = compute_digest(
        "transformers", str(tmp_path), spec.revision, "float32", None, {}
    )
    assert (spec.id == id_without_date) == keeps_model_id


@pytest.mark.parametrize(
    ("engine", "compute_capabilities", "expected_dtype"),
    [
        ("vllm", "9.0\n", "bfloat16"),
        ("vllm", "8.6\n7.5\n", "float16"),
        ("transformers", "7.5\n", "bfloat16"),
    ],
)
def test_default_dtype_is_supported_by_the_gpus(
    tmp_path, monkeypatch, engine, compute_capabilities, expected_dtype
):
    monkeypatch.setattr("explora.engines.spec._run_nvidia_smi", lambda *_: compute_capabilities)
    spec = resolve_spec_with_template(tmp_path, "", engine=engine, device="cuda")
    assert spec.dtype == expected_dtype
