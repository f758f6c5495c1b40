"""A change to the parser rescores stored responses without requesting them again."""

import pytest

import explora
from explora.parsing.response_parser import ResponseParser

from scripted import make_row, write_csv


@pytest.mark.long
def test_changed_verdict_sends_no_request(project, server, monkeypatch):
    monkeypatch.chdir(project.directory)
    write_csv("rows.csv", [make_row(number) for number in range(1000, 1040)])
    (project.directory / "prompt.txt").write_text("Look carefully. <<text>>")

    def evaluate_accuracy():
        (row,) = explora.evaluate(project.config_path, prompts=["prompt.txt"], on="rows.csv")
        return row["accuracy"]

    parse_answer = ResponseParser.parse_answer
    with monkeypatch.context() as patch:
        misread_label = make_row(1000)[1]
        patch.setattr(
            ResponseParser,
            "parse_answer",
            lambda *args: None if (answer := parse_answer(*args)) == misread_label else answer,
        )
        previous_accuracy = evaluate_accuracy()
    request_count = len(server.requests)
    assert evaluate_accuracy() > previous_accuracy
    assert len(server.requests) == request_count
