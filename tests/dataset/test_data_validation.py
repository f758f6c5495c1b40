"""Detection of label typos, of files that change while they are read, and of unsafe records."""

import json
import os

import pytest

from explora.core.errors import InputError
from explora.dataset.labels import find_label_typos
from explora.dataset.rows import select_fields
from explora.dataset.sources import SourceFile, check_sources_unchanged, fetch_all_sources
from explora.dataset.splits import build_dataset

COMMON_LABELS = ["shipping", "billing", "p1", "A*", "red", "card_payment_fee", "reproducible"] * 40


@pytest.mark.parametrize(
    ("rare_label", "expected"),
    [
        ("shiping", "shipping"),
        ("Biling", "billing"),
        ("shpiping", "shipping"),
        ("shippingg", "shipping"),
        ("bil", "billing"),
        ("s", "shipping"),
        ("rde", "red"),
        ("card_paymnt_fe", "card_payment_fee"),
        ("refund", None),
        ("p2", None),
        ("A", None),
        ("irreproducible", None),
    ],
)
def test_typos_are_distinguished_from_new_labels(rare_label, expected):
    assert find_label_typos([*COMMON_LABELS, rare_label], []).get(rare_label) == expected


def test_published_or_frequent_label_is_not_a_typo():
    assert find_label_typos([*COMMON_LABELS, "filling"], ["filling"]) == {}
    assert find_label_typos(COMMON_LABELS + ["filling"] * 3, []) == {}


def test_select_fields_copies_only_the_named_nested_fields():
    record = {"QA": {"question": "q", "asker": "ann@example.com"}, "tags": ["a", "b"], "email": "e"}
    assert select_fields(record, ["tags.-1", "qa.question"]) == {
        "QA": {"question": "q"},
        "tags": {"-1": "b"},
    }
    assert select_fields(record, ["qa", "qa.question", "missing"]) == {"QA": record["QA"]}


@pytest.mark.parametrize("edit", ["append", "rewrite", "delete"])
def test_file_modified_during_reading_is_rejected(project, edit):
    sources, path = fetch_all_sources(project.load_config()), project.directory / "train.csv"
    check_sources_unchanged(sources)
    if edit == "delete":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes() + b"late,red\n" * (edit == "append"))
        os.utime(path, ns=(0, sources["train"][0].stat_result.st_mtime_ns + (edit == "rewrite")))
    with pytest.raises(InputError, match=r"train\.csv changed while it was read"):
        check_sources_unchanged(sources)


@pytest.mark.parametrize("depth", [70, 900, 100_000])
@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
def test_deeply_nested_json_is_rejected_with_its_row_number(project, name, depth):
    rows = [json.dumps({"text": "a", "label": "b"}), f'{{"text": {"[" * depth}{"]" * depth}}}']
    text = "\n".join(rows) if name.endswith("l") else f"[{','.join(rows)}]"
    with pytest.raises(InputError, match=rf"{name}, row \d: .*nested"):
        build_dataset({"train": [SourceFile(name, text.encode())]}, project.load_config())
