"""Every part of a conversation reaches the model as text, or is an error that names the row."""

import json

import pytest

from explora.config.loader import load_config
from explora.core.errors import InputError
from explora.dataset.rows import read_rows
from explora.dataset.sources import fetch_sources
from explora.dataset.streaming_io import UnlabeledFile

QUESTION = {"role": "user", "content": "Where is it?"}
RESPONSE = {"role": "assistant", "content": "In Split."}
CALL = {"name": "trace", "arguments": {"order": 7}}


def load_conversations(directory, conversations, inputs=("history", "user"), query=None):
    """Write `conversations` to a file, and return the config that reads it."""
    records = ({"note": "a note", "messages": messages} for messages in conversations)
    (directory / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    data, task = {"train": "t.jsonl", "query": query}, {"inputs": inputs, "answer": "assistant"}
    return load_config({"name": "chat", "folder": directory, "data": data, "task": task})


def read_examples(config):
    (source,) = fetch_sources(config.data.train, config.base_directory)
    return [row.to_example(config) for row in read_rows(source, config)]


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"role": "assistant", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "content": "depot 12"},
        ],
        [
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "content": {"type": "location", "name": "depot 12"}},
        ],
        [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "name": "trace", "input": {"order": 7}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": "depot 12"}]},
        ],
    ],
    ids=["tool", "function", "content parts"],
)
def test_tool_calls_and_results_are_input_text(tmp_path, turns):
    (example,) = read_examples(load_conversations(tmp_path, [[QUESTION, *turns, RESPONSE]]))
    offsets = [example.text.index(text) for text in ("Where is", json.dumps(CALL), "depot 12")]
    assert (offsets, example.answer) == (sorted(offsets), "In Split.")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA"}},
        {"type": "image", "text": None},
        {"inlineData": {"data": "AAAA"}},
    ],
)
def test_media_part_is_an_error_only_if_the_task_uses_it(tmp_path, part):
    question = {"role": "user", "content": [{"type": "text", "text": "And this?"}, part]}
    conversations = [[QUESTION, RESPONSE], [question, RESPONSE]]
    config = load_conversations(tmp_path, conversations)
    with pytest.raises(InputError, match=r"t\.jsonl, row 2: a message has a part of type"):
        read_examples(config)
    with pytest.raises(InputError, match=r"t\.jsonl, row 2: a message has a part of type"):
        list(UnlabeledFile(tmp_path / "t.jsonl", config, ["user"], "prediction").read_rows())
    assert len(read_examples(load_conversations(tmp_path, conversations, ["note"]))) == 2
    query = "SELECT rowid, * FROM data WHERE rowid = 0"
    assert len(read_examples(load_conversations(tmp_path, conversations, query=query))) == 1
