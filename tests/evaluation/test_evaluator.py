"""Tests that one evaluator handles prompts of any template and structure."""

import json
from dataclasses import replace

import numpy as np
import pytest

import explora
from explora._util.files import write_json
from explora.dataset.sources import fetch_all_sources
from explora.dataset.splits import build_dataset
from explora.engines.model import ModelManager
from explora.evaluation.model_roles import ModelRoles
from explora.evaluation.records import EvaluationTags
from explora.evaluation.run import Run
from explora.experiment.experiment import Experiment
from explora.promotion.inference_config import resolve_inference_config
from explora.prompt.prompt import PromptSpec
from explora.prompt.serialization import serialize_prompt
from explora.retrieval.knn_selector import KnnSelector
from explora.retrieval.selectors import StaticSelector


@pytest.fixture
def experiment(project):
    config = project.load_config()
    return Experiment(config, build_dataset(fetch_all_sources(config), config))


def evaluate_prompts(experiment, prompts):
    """Return the results on the validation split, and the first prompt's inference config."""
    items = [(prompt, example) for example in experiment.validation_examples for prompt in prompts]
    with Run(experiment.config, ModelManager(experiment.config), "test") as run:
        evaluator = ModelRoles(run, experiment.dataset).search_evaluator
        results = evaluator.evaluate(items, EvaluationTags("search"))
        assert [(result.prompt, result.example) for result in results] == items
        return results, resolve_inference_config(evaluator, prompts[0])


def test_prompts_with_different_templates_are_recorded_separately(project, experiment):
    exemplars = tuple(experiment.dataset.splits["candidates"][:2])
    templates = [
        replace(experiment.template, instruction=instruction)
        for instruction in ("Go carefully.", "Go hastily.")
    ]
    templates.append(replace(templates[0], label_display="none"))
    prompts = [PromptSpec.from_exemplars(template, exemplars) for template in templates]
    evaluate_prompts(experiment, prompts)
    careful_row, no_labels_row, hasty_row = project.run_sql(
        """SELECT instruction, label_display, exemplar_ids, 1 - avg(loss)
           FROM losses JOIN prompts USING (prompt_id) GROUP BY ALL ORDER BY 1, 2"""
    )
    assert careful_row[:3] == ("Go carefully.", "all", [exemplar.id for exemplar in exemplars])
    assert no_labels_row[:2] == ("Go carefully.", "none")
    assert careful_row[3] > 0.65 > 0.3 > hasty_row[3]
    requests = project.server.requests
    label_listing_count = sum("one of: blue" in json.dumps(body) for body in requests)
    assert label_listing_count == 2 * len(experiment.validation_examples) == len(requests) * 2 / 3


def test_static_and_knn_selectors_are_served_as_they_were_evaluated(project, experiment):
    pool = tuple(experiment.dataset.splits["candidates"][:8])
    embeddings = np.pad(experiment.embedder([row.text for row in pool]), ((0, 0), (0, 1)))
    knn_selector = KnnSelector("knn", pool, embeddings, experiment.embedder, shots=2)
    prompt = PromptSpec(experiment.template, (StaticSelector(pool[:3]), knn_selector))
    results, inference_config = evaluate_prompts(experiment, [prompt])
    assert {result.exemplars[:3] for result in results} == {pool[:3]}
    assert {len(set(result.exemplars)) for result in results} == {5}
    assert len({result.exemplars for result in results}) > 5
    assert project.run_sql("SELECT selector, shots FROM prompts") == [("fixed+knn", 5)]

    document = {"format": 1, "version": 1, **serialize_prompt(prompt, inference_config, [])}
    write_json(project.directory / "prompt.json", document)
    published = explora.load(project.directory)
    assert published.spec == prompt
    sent_messages = [body["messages"] for body in project.server.requests]
    for example in experiment.validation_examples[:10]:
        assert published.messages(**example.inputs) in sent_messages
