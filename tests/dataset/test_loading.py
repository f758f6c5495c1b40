"""The loaders of `select` and `evaluate` agree on a file, and read errors quote no row."""

import json

import pandas as pd
import pytest

from explora.config import DataConfig
from explora.config.loader import load_config
from explora.core.errors import InputError
from explora.core.tombstones import ErasedRows
from explora.dataset.loading import load_unsplit_dataset
from explora.dataset.readers import read_records
from explora.dataset.sources import SourceFile, fetch_all_sources
from explora.dataset.splits import build_dataset
from explora.dataset.writers import save_table


@pytest.mark.parametrize(("distinct_count", "expected"), [(200, True), (3, False)])
def test_both_loaders_detect_multiline_answers_alike(tmp_path, distinct_count, expected):
    answers = ["Dear Ann,\nsorry.", *(f"Reply {index % distinct_count}" for index in range(199))]
    records = ({"text": f"Order {index}", "reply": text} for index, text in enumerate(answers))
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = {"inputs": ["text"], "answer": "reply", "metric": "judge", "rubric": "Polite"}
    config = load_config(
        {"name": "t", "folder": tmp_path, "data": {"train": "t.jsonl"}, "task": task}
    )
    sources = fetch_all_sources(config)
    unsplit_dataset = load_unsplit_dataset(sources["train"], config, ErasedRows())
    assert unsplit_dataset.has_multiline_answers == expected
    assert build_dataset(sources, config).has_multiline_answers == expected


def test_a_query_that_names_the_list_of_records_gets_the_whole_document():
    source = SourceFile("t.json", b'{"keywords": ["a"], "examples": [{"x": 1}, {"x": 2}]}')
    assert len(list(read_records(source, DataConfig(), []))) == 2
    query = "SELECT unnest(examples::JSON[]) FROM data"
    assert len(list(read_records(source, DataConfig(query=query), []))) == 1


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_library_message_about_a_corrupt_file_is_private(name):
    with pytest.raises(InputError) as error:
        list(read_records(SourceFile(name, b"not a table"), DataConfig(), []))
    error.value.redact_private_text()
    assert str(error.value).endswith("file: [withheld]")


def test_library_message_about_mixed_types_is_private(tmp_path):
    with pytest.raises(InputError) as error:
        save_table("train", pd.DataFrame({"text": [1, "secret"]}), tmp_path)
    error.value.redact_private_text()
    assert "secret" not in str(error.value)
