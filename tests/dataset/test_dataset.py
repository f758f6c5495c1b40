"""Reading, cleaning and splitting data files with `build_dataset`."""

import json
import random
import unicodedata

import fsspec
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explora.config.loader import load_config
from explora.core.errors import InputError
from explora.dataset.rows import read_rows
from explora.dataset.sources import SourceFile, fetch_all_sources, redact_url
from explora.dataset.splits import SplitConstraints, build_dataset

from conftest import REPOSITORY_ROOT
from scripted import make_row

ROWS = [
    [f'say "é{index}",\nplease', ["007", "NA", "None", "true"][index % 4]] for index in range(150)
]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
CSV = FRAME.to_csv(index=False)


def build_config(*overrides):
    values = {
        "name": "t",
        "data": {"train": "t.csv"},
        "task": {"inputs": "text", "answer": "label"},
    }
    return load_config(values, overrides)


def build_from_bytes(content, name="t.csv", *overrides):
    return build_dataset({"train": [SourceFile(name, content)]}, build_config(*overrides))


def build_sources(rows, columns=("text", "label")):
    return [SourceFile("t.csv", pd.DataFrame(rows, columns=columns).to_csv(index=False).encode())]


def build_from_rows(rows, *overrides, constraints=None):
    return build_dataset({"train": build_sources(rows)}, build_config(*overrides), constraints)


def get_splits_by_key(dataset):
    return {
        example.key: split for split, examples in dataset.splits.items() for example in examples
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("t.csv", unicodedata.normalize("NFD", CSV).replace("say ", "say\N{NO-BREAK SPACE}")),
        ("t.csv", CSV.replace(",true", ",True.", 1)),
        ("t.jsonl", FRAME.to_json(orient="records", indent=1)),
        ("t.CSV", FRAME.to_csv(index=False, sep=";")),
        ("t.csv", "Export of March,\n,\n" + CSV.replace("text,label", " Text ,LABEL") + ",\n\n"),
        ("t.csv", FRAME.sample(frac=1, random_state=0).to_csv()),
        ("t.tsv", FRAME.to_csv(index=False, sep="\t")),
        ("t.json", FRAME.to_json(orient="records", indent=1)),
        ("t.json", FRAME.to_json(orient="index")),
        ("t.jsonl", FRAME.to_json(orient="records", lines=True) + "\n"),
    ],
    ids=range(11),
)
def test_format_variants_yield_the_same_examples(name, text):
    dataset = build_from_bytes(text.encode(), name)
    assert dataset.digest == build_from_bytes(CSV.encode()).digest
    assert dataset.labels == ["007", "NA", "None", "true"]


def test_parquet_and_xlsx_yield_the_same_examples(tmp_path):
    FRAME.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    expected_digest = build_from_bytes(CSV.encode()).digest
    assert build_from_bytes((tmp_path / "t.xlsx").read_bytes(), "t.xlsx").digest == expected_digest
    assert build_from_bytes(FRAME.to_parquet(), "t.parquet").digest == expected_digest


def test_non_utf8_file_requires_data_encoding():
    with pytest.raises(InputError, match=r"t\.csv, row 2: .*data\.encoding"):
        build_from_bytes(CSV.encode("cp1252"))
    dataset = build_from_bytes(CSV.encode("cp1252"), "t.csv", "data.encoding=cp1252")
    assert dataset.digest == build_from_bytes(CSV.encode()).digest


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "text,label\na,b\nc,d,e\n", "t.csv, row 3: 3 fields"),
        ("t.csv", 'text,label\na,b\n"c,d\ne,f\n', "t.csv, row 3: a quote"),
        ("t.csv", "text,label,\nhello, world,pos\n", "t.csv, row 2: 3 fields"),
        ("t.csv", "text,tag\na,b\n", "no column 'label'; its columns are text, tag"),
        ("t.csv", "text,label,Label\na,b,c\n", "two columns"),
        ("t.csv", "", "no rows"),
        ("t.csv", "text,label\na,b\n", r"too few rows.*1 usable rows; about \d+ rows"),
        ("t.jsonl", '{"text": "a", "label": "b"}\n{"text"\n', "t.jsonl, row 2: not valid JSON"),
        ("t.jsonl", '{"text": "\\ud800", "label": "b"}\n', "row 1: .*surrogate"),
        ("t.parquet", "text,label\n", "not a readable parquet file"),
        ("t.dat", "text,label\n", "data.format"),
    ],
)
def test_malformed_file_error_names_the_row_and_cause(name, text, message):
    with pytest.raises(InputError, match=message):
        build_from_bytes(text.encode(), name)


@pytest.mark.parametrize("texts", [['"I loved it', "awful", 'size 12"'], ['"Great" film']])
def test_quotes_in_unquoted_tsv_are_literal(texts):
    lines = ["text\tlabel", *(f"{text}\tred" for text in texts)]
    rows = read_rows(SourceFile("t.tsv", "\n".join(lines).encode()), build_config())
    assert [row.to_example(build_config()).text for row in rows] == texts


def test_a_title_is_skipped_when_a_query_names_the_columns():
    text = "Tickets\n" + FRAME.to_csv(index=False, sep=";")
    dataset = build_from_bytes(text.encode(), "t.csv", "data.query=FROM data")
    assert dataset.digest == build_from_bytes(CSV.encode()).digest


def test_single_multiline_answer_is_dropped():
    dataset = build_from_rows([make_row(index) for index in range(200)] + [["odd", "red\nask Sam"]])
    assert (dataset.labels, dataset.has_multiline_answers) == (["blue", "green", "red"], False)
    assert dataset.dropped_counts == {"answers with a line break": 1}


def test_redact_url_removes_credentials():
    assert (
        redact_url("zip://t.csv::https://u:pw@host/a.zip?sig=1")
        == "zip://t.csv::https://host/a.zip"
    )


def test_nested_fields_lists_and_integral_floats_are_read_as_text():
    records = [{"qa": {"q": [f"a{index}", "b"], "answer": float(index)}} for index in range(120)]
    overrides = ["task.inputs=qa.q", "task.answer=qa.answer"]
    dataset = build_from_bytes(json.dumps(records).encode(), "t.json", *overrides)
    example = dataset.splits["test"][0]
    assert example.text == f"a{example.answer}\nb"
    assert dataset.labels == []
    query = "data.query=SELECT qa.q AS text, (qa->>'answer')::DOUBLE AS label FROM data"
    assert build_from_bytes(json.dumps(records).encode(), "t.json", query).digest == dataset.digest


def test_a_query_can_read_only_its_file():
    with pytest.raises(InputError, match=r"data\.query failed"):
        build_from_bytes(
            CSV.encode(), "t.csv", f"data.query=FROM read_csv('{REPOSITORY_ROOT}/data/tickets.csv')"
        )


def test_unusable_rows_are_counted_and_never_used():
    rows = [make_row(index) for index in range(200)]
    unusable_rows = [
        [rows[0][0].upper(), rows[0][1]],
        [rows[1][0], "blue"],
        ["lonely", " "],
        ["", "red"],
    ]
    files = {"train": build_sources(rows + unusable_rows), "test": build_sources(rows[180:])}
    dataset = build_dataset(files, build_config())
    assert dataset.dropped_counts == {
        "duplicates": 1,
        "conflicting labels": 2,
        "empty answers": 1,
        "empty inputs": 1,
        "also in another file": 20,
    }
    assert len(get_splits_by_key(dataset)) == sum(map(len, dataset.splits.values())) == 199
    assert {example.text for example in dataset.splits["test"]} == {text for text, _ in rows[180:]}


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(1, 200))
def test_adding_and_shuffling_rows_moves_no_row(start, added_count):
    rows = [make_row(start + index) for index in range(200 + added_count)]
    original_splits = get_splits_by_key(build_from_rows(rows[:200]))
    random.Random(start).shuffle(rows)
    assert original_splits.items() <= get_splits_by_key(build_from_rows(rows)).items()


def test_each_group_is_in_one_split():
    rows = [[*make_row(index), f"customer {index % 60}"] for index in range(300)]
    files = {"train": build_sources(rows, ["text", "label", "who"])}
    splits = build_dataset(files, build_config("data.group=who")).splits.values()
    groups = [{example.group for example in split} for split in splits]
    assert sum(map(len, groups)) == 60


def test_caps_keep_the_lowest_hashes_and_the_published_exemplars():
    rows = [make_row(index) for index in range(300)]
    all_candidates = build_from_rows(rows).splits["candidates"]
    last_candidate = all_candidates[-1]
    capped = build_from_rows(
        rows,
        "data.caps.candidates=10",
        constraints=SplitConstraints({last_candidate.key: last_candidate.id}),
    )
    assert capped.splits["candidates"] == [*all_candidates[:10], last_candidate]


def test_pinned_rows_are_candidates_and_banned_rows_are_excluded():
    rows = [make_row(index) for index in range(300)]
    default_splits = build_from_rows(rows).splits
    pinned, banned = default_splits["test"][0], default_splits["candidates"][0]
    dataset = build_from_rows(rows, f"search.pin={pinned.text}", f"search.ban={banned.id[:8]}")
    assert get_splits_by_key(dataset)[pinned.key] == "candidates"
    assert banned.key not in get_splits_by_key(dataset)
    with pytest.raises(InputError, match=r"search\.pin: 0 usable"):
        build_from_rows(rows, "search.pin=no such text")
    with pytest.raises(InputError, match=r"search\.ban: 0 usable"):
        build_from_rows(rows, "search.ban=a typo")


def test_an_answer_outside_the_listed_labels_names_its_row():
    with pytest.raises(InputError, match=r"row 4: 'blue' is not in task\.labels"):
        build_from_rows([make_row(index) for index in range(200)], "task.labels=[red, green]")


def test_glob_and_url_yield_the_same_examples_as_one_file(tmp_path):
    for part in (0, 1):
        FRAME[part::2].to_csv(tmp_path / f"part{part}.csv", index=False)
    fsspec.filesystem("memory").pipe("/explora/t.csv", CSV.encode())
    for location in (tmp_path / "part*.csv", "memory://explora/t.csv"):
        config = build_config(f"data.train={location}")
        assert (
            build_dataset(fetch_all_sources(config), config).digest
            == build_from_bytes(CSV.encode()).digest
        )
