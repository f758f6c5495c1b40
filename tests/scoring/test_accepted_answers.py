"""Rows with several accepted answers, any one of which is correct."""

import pytest
from answer_tasks import build_config, load_experiment

from explora.core.errors import InputError
from explora.scoring.scorer import Scorer

OVERRIDES = ["task.answer=label.0", "task.accepted_answers=label", "task.labels=none"]


def create_scorer(experiment):
    return Scorer(experiment.config.task, experiment.config.base_directory)


@pytest.mark.parametrize(
    ("metric", "cell", "answers"),
    [
        ("exact", ["Split", "City of Split", ""], ["split", "city of split", "city"]),
        ("numeric", [1, "2.5"], ["1", "5/2", "3"]),
        ("json", [{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}', '{"a": 2}']),
    ],
)
def test_any_accepted_answer_is_correct(tmp_path, metric, cell, answers):
    experiment = load_experiment(tmp_path, [cell], f"task.metric={metric}", *OVERRIDES)
    example = experiment.dataset.held_out[0]
    pairs = [(answer, example) for answer in [None, *answers]]
    assert create_scorer(experiment).compute_losses(pairs) == [1, 0, 0, 1]
    assert example.answer == experiment.template.answer_format.convert_cell(cell[0])


def test_unknown_column_is_an_error(tmp_path):
    experiment = load_experiment(tmp_path, ["a", "b"], "task.accepted_answers=aliases")
    with pytest.raises(InputError, match=r"task\.accepted_answers: .* has a column 'aliases'"):
        create_scorer(experiment).validate_metric(experiment.dataset.held_out)


def test_accepted_answers_cannot_be_an_input(tmp_path):
    with pytest.raises(InputError, match="leaks the answer"):
        build_config(tmp_path, "task.accepted_answers=text")
