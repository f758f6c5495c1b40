"""Near-duplicates: their detection, and their effect on the splits, `select` and `evaluate`."""

import csv
import io
import random
import re
import string
from types import SimpleNamespace

import pytest

import explora
from explora.commands.evaluate import cluster_evaluation_rows, mask_evaluation_rows
from explora.config.loader import load_config
from explora.core.errors import TooFewRowsError
from explora.core.example import Example
from explora.dataset import deduplication
from explora.dataset.near_duplicates import find_near_duplicate_clusters
from explora.dataset.sources import SourceFile
from explora.dataset.splits import SplitConstraints, build_dataset

from scripted import LABELS
from topics import configure_auto_search

TASK = {"inputs": ["text"], "answer": "label"}
TICKET = "My card was charged twice for one order, and I need a refund."
CONTEXT = "The mill opened in spring. Its owner sold flour to the bakers of the town. " * 4
DECORATIONS = [
    lambda text, _: text.upper().replace(" ", ", ") + "!!",
    lambda text, number: f"Ticket #{number}: {text}",
    lambda text, number: f"Hello team,\n{text}\n\nBest regards,\nAgent {number}",
    lambda text, _: text[:9] + text[10:],
]


def find_clusters(inputs, answers=None):
    rows = [[value] if isinstance(value, str) else value for value in inputs]
    config = load_config({"name": "t", "task": TASK})
    answer_format = config.task.build_answer_format()
    return find_near_duplicate_clusters(rows, answers or ["x"] * len(rows), answer_format)


def make_tickets(count, seed=0):
    """Return rows of random words and random labels, so that only a copy reveals a label."""
    rng = random.Random(seed)

    def make_word():
        return "".join(rng.choices(string.ascii_lowercase, k=6))

    return [[" ".join(make_word() for _ in range(6)), rng.choice(LABELS)] for _ in range(count)]


def make_copies(rows, decorations=DECORATIONS):
    return [
        [decorate(text, 1000 + number), label]
        for decorate in decorations
        for number, (text, label) in enumerate(rows)
    ]


def build_from_rows(constraints=None, **rows_by_role):
    sources = {}
    for role, rows in rows_by_role.items():
        csv.writer(buffer := io.StringIO()).writerows([["text", "label"], *rows])
        sources[role] = [SourceFile(f"{role}.csv", buffer.getvalue().encode())]
    data = {role: f"{role}.csv" for role in rows_by_role}
    return build_dataset(
        sources, load_config({"name": "t", "data": data, "task": TASK}), constraints
    )


def build_constraints(dataset):
    return SplitConstraints(
        used_keys=[row.key for row in dataset.examples],
        tested_keys=[row.key for row in dataset.splits["test"]],
    )


@pytest.mark.parametrize(
    "texts",
    [
        [TICKET, "my card was charged twice for one order and i need a refund"],
        [f"[T-4411] {TICKET}", f"Ticket 90210 {TICKET}", f"#12 - {TICKET}"],
        [f"Hi, {TICKET} Thanks, Ann", f"Dear support team,\n{TICKET}\n--\nBob Lee\nAcme Inc."],
        [TICKET, f"ahoy there {TICKET}"],
        [f"hello team {TICKET[:-1]} thanks", f"#7 {TICKET[:-1]} kind regards ann"],
        [f"{'3fa85f64-' * 4}: {TICKET}", f"{'c9b2d0e1-' * 4}: {TICKET}"],
        [TICKET, f"Ref 1234: {TICKET.replace('charged', 'chraged')} Sent from my phone"],
        ["Wo bleibt meine Überweisung?", "Guten Tag! Wo bleibt meine Uberweisung"],
        ["我的银行卡被扣了两次钱。", "您好\uff0c我的银行卡被扣了两次钱\uff01谢谢"],
        ["मेरा कार्ड काम नहीं कर रहा।", "नमस्ते, मेरा कार्ड काम नहीं कर रहा"],
        [["Refund", TICKET], ["Re: Refund", f"Hello, {TICKET}"]],
    ],
)
def test_decorated_copies_form_one_cluster(texts):
    assert find_clusters(texts) == [list(range(len(texts)))]


@pytest.mark.parametrize(
    "texts",
    [
        [f"{CONTEXT}Who sold flour?", f"{CONTEXT}Who opened it?"],
        [f"Who sold flour? {CONTEXT}", f"Who opened it? {CONTEXT}"],
        [[CONTEXT, "It is old."], [CONTEXT, "Flour is sold."]],
        [f"{CONTEXT}The bakers paid for it.", f"{CONTEXT}The town had a mill."],
        ["Add 15 songs to my evening playlist", "Add 1.5 songs to my evening playlist"],
        ["Book a table in Paris for tonight", "Book a table in Rome for tonight"],
        [f"Order {number} has not arrived" for number in range(1000, 1100)],
        [f"Classify the following product review: {text[:13]}" for text, _ in make_tickets(60)],
        [
            f"{text}\nThis message is confidential and may not be shared"
            for text, _ in make_tickets(60)
        ],
        ["???", "!!!"],
    ],
)
def test_shared_template_or_context_forms_no_cluster(texts):
    assert find_clusters(texts) == []


def test_core_with_various_answers_forms_no_cluster_but_one_wrong_label_is_tolerated():
    texts = [f"{CONTEXT}Topic: {topic}" for topic in ("mills", "bread", "cars", "ships")]
    assert find_clusters(texts, ["yes", "yes", "no", "no"]) == []
    copies = [text for text, _ in make_copies([[TICKET, ""]])]
    assert find_clusters(copies, ["a", "a", "a", "b"]) == [[0, 1, 2]]


def test_many_numbered_copies_form_clusters_if_each_text_is_rare():
    texts = [f"#{1000 + n}: {text}" for text, _ in make_tickets(80) for n in range(40)]
    assert [len(cluster) for cluster in find_clusters(texts)] == [40] * 80


@pytest.mark.parametrize("seed", range(5))
def test_copies_change_no_split_wherever_they_are_added(seed):
    tickets = make_tickets(30 + 20 * seed, seed)
    original, rows = build_from_rows(train=tickets), tickets + make_copies(tickets)
    appended = build_from_rows(train=rows)
    assert appended.splits == original.splits
    assert appended.dropped_counts == {"near-duplicates": 4 * len(tickets)}
    random.Random(seed).shuffle(rows)
    assert build_from_rows(build_constraints(original), train=rows).splits == original.splits


@pytest.mark.parametrize("role", ["test", "validation"])
def test_held_out_file_keeps_its_rows_unless_a_search_saw_their_copies(role):
    tickets = make_tickets(200)
    own_rows = make_copies(tickets[:40], DECORATIONS[1:2])
    dataset = build_from_rows(train=tickets, **{role: own_rows})
    assert (len(dataset.splits[role]), len(dataset.examples)) == (40, 200)

    previous = build_from_rows(train=tickets)
    files = {role: own_rows + make_tickets(20, seed=1)}
    dataset = build_from_rows(build_constraints(previous), train=tickets, **files)
    searched_texts = [row.text for row in previous.retrieval_pool]
    assert not any(text in row.text for text in searched_texts for row in dataset.splits["test"])


def test_rows_that_were_searched_before_deduplication_are_never_tested(monkeypatch):
    def build_twice(ticket_count):
        rows = make_copies(make_tickets(ticket_count))
        with monkeypatch.context() as patch:
            patch.setattr(deduplication, "find_near_duplicate_clusters", lambda *_: [])
            previous = build_from_rows(train=rows)
        return previous, build_from_rows(build_constraints(previous), train=rows)

    previous, current = build_twice(400)
    assert set(current.splits["test"]).isdisjoint(previous.retrieval_pool)
    with pytest.raises(TooFewRowsError, match="near-duplicates"):
        build_twice(40)


def copy_matching_exemplar(_, exemplars, query):
    """Answer with the label of the exemplar that shares the most words with `query`."""

    def count_shared_words(exemplar):
        return len(set(re.findall("[a-z]{6}", query.lower())) & set(exemplar[0].lower().split()))

    fallback = ("", LABELS[len(set(query)) % 3])
    return max([fallback, *exemplars], key=count_shared_words)[1]


copy_matching_exemplar.propose_instruction = lambda _: "Name a colour."
ONE_LINE_DECORATIONS = [
    lambda text, number: f"Ticket #{number}: {text}",
    lambda text, _: f"{text} !",
    lambda text, _: f"Hi, {text} - Ann",
    lambda text, _: text,
]


@pytest.mark.usefixtures("without_prefect")
def test_select_reports_chance_accuracy_if_only_copies_reveal_the_labels(project):
    rows = make_copies(make_tickets(90), ONE_LINE_DECORATIONS)
    configure_auto_search(project, copy_matching_exemplar, rows, budget=60)
    summary = project.select()
    lower_bound, upper_bound = summary["test"]["interval"]
    assert lower_bound < 1 / 3 < upper_bound
    tested_rows = project.run_sql("SELECT DISTINCT example_id FROM losses WHERE phase = 'test'")

    project.save_rows(rows[::-1])
    assert project.select()["data"]["added"] == 0
    query = "SELECT DISTINCT example_id FROM losses WHERE phase = 'test'"
    assert sorted(project.run_sql(query)) == sorted(tested_rows)


@pytest.mark.usefixtures("without_prefect")
@pytest.mark.parametrize(
    "method", ["knn", pytest.param("knn+cascade", marks=pytest.mark.long), "random"]
)
def test_evaluate_neither_shows_a_row_its_copy_nor_counts_copies_separately(project, method):
    tickets = make_tickets(90)
    configure_auto_search(project, copy_matching_exemplar, tickets, budget=20)
    project.select(f"search.method={method}", "search.shots=3")
    published = explora.load(project.prompt_directory).spec
    copies = make_copies(tickets, ONE_LINE_DECORATIONS[:3])
    examples = [Example.create({"text": text}, label) for text, label in copies]
    prompts = [SimpleNamespace(spec=published)]
    rows, clusters = cluster_evaluation_rows(examples, prompts, published.template.answer_format)
    assert len(rows) == 3 * (90 - len(published.static_exemplars))
    assert 3 * len({row.cluster_id for row in rows}) == len(rows)

    prompt, queries = mask_evaluation_rows(clusters, published), [row.inputs for row in rows]
    for row, exemplars in zip(rows, prompt.select_exemplars(queries, rows), strict=True):
        assert not any(exemplar.text in row.text for exemplar in exemplars)
    answers = prompt.predict_confident(queries, rows)
    assert sum(answer == row.answer for answer, row in zip(answers, rows, strict=True)) < 135
