"""A task with unstated rules, a model that follows given rules, and an unreliable teacher."""

import random
import re
from dataclasses import dataclass

import yaml

from scripted import hash_to_unit_interval

QUEUES = ["general", "billing", "shipping", "legal", "security", "hardware"]
KEYWORDS = [
    "voucher",
    "pallet",
    "subpoena",
    "phishing",
    "firmware",
    "overdraft",
    "customs",
    "trademark",
    "ransomware",
    "gasket",
    "rebate",
    "freight",
    "arbitration",
    "keylogger",
    "capacitor",
    "invoice",
    "courier",
    "patent",
    "malware",
    "solder",
]
FILLER_WORDS = [
    "the",
    "a",
    "customer",
    "ticket",
    "text",
    "mentions",
    "about",
    "please",
    "could",
    "we",
    "our",
    "your",
    "team",
    "last",
    "week",
    "again",
    "today",
    "order",
    "account",
    "problem",
    "question",
    "help",
    "thanks",
    "when",
    "if",
    "is",
    "to",
    "and",
    "it",
    "that",
    "this",
    "with",
    "for",
    "message",
    "reply",
    "waiting",
    "still",
    "never",
    "always",
    "after",
    "before",
    "morning",
    "office",
    "manager",
    "update",
    "answer",
]
TEACHER_MODEL = "teacher"
RULE_PHRASINGS = [
    'If the text mentions "{keyword}", answer {queue}.',
    "- A ticket about a {keyword} always goes to the {queue} team.",
    "1. Choose {queue} when the customer writes {keyword}",
]


@dataclass(frozen=True)
class RuleTask:
    """Each row has at most one keyword, at a random position, which determines its queue."""

    rule_count: int = 16
    seed: int = 0
    row_words: int = 120
    teacher_error_rate: float = 1 / 3
    rules_per_response: int = 4
    """The teacher proposes rules for the first keywords in a request, wherever they occur."""
    model_error_rate: float = 0
    """The probability of a wrong answer, which is drawn anew for every prompt."""
    last_rule_wins: bool = False
    queue_offset: int = 0

    def get_queue(self, text):
        """Return the gold answer to `text`."""
        keywords = _find_keywords(text)
        if not keywords:
            return QUEUES[0]
        index = KEYWORDS.index(keywords[0])
        return QUEUES[1 + (index + self.queue_offset * (index == 0)) % (len(QUEUES) - 1)]

    def make_rows(self, numbers):
        """Return a [text, queue] row for each of `numbers`. A fifth of them have no keyword."""
        rows = []
        for number in numbers:
            rng = random.Random(f"{self.seed} {number}")
            words = rng.choices(FILLER_WORDS, k=self.row_words)
            if rng.random() > 0.2:
                words.insert(rng.randrange(len(words)), rng.choice(KEYWORDS[: self.rule_count]))
            text = f"{' '.join(words)} ref{number:06}"
            rows.append([text, self.get_queue(text)])
        return rows

    def answer_query(self, messages):
        """Apply a line of the system message that has the query's keyword; ignore the exemplars."""
        query, lines = messages[-1]["content"], messages[0]["content"].splitlines()
        queues = [
            queue
            for line in lines
            if set(_find_keywords(line)) & set(_find_keywords(query))
            for queue in QUEUES
            if queue in line
        ]
        queue = (queues or QUEUES[:1])[-1 if self.last_rule_wins else 0]
        noise = hash_to_unit_interval(self.seed, messages)
        if noise < self.model_error_rate:
            return random.Random(noise).choice([other for other in QUEUES if other != queue])
        return queue

    def propose_rules(self, request):
        """Return one sentence for each keyword, whatever the layout of `request`."""
        rng = random.Random(f"{self.seed} {request}")
        lines = []
        for keyword in _find_keywords(request)[: self.rules_per_response]:
            queue = self.get_queue(keyword)
            if rng.random() < self.teacher_error_rate:
                queue = rng.choice([other for other in QUEUES if other != queue])
            lines.append(rng.choice(RULE_PHRASINGS).format(keyword=keyword, queue=queue))
        return "\n".join(["Here are the rules:", *lines])

    def generate_response(self, body):
        """Respond to the `body` of a chat request as the teacher or as the model."""
        if body["model"] == TEACHER_MODEL:
            return self.propose_rules(body["messages"][-1]["content"])
        return self.answer_query(body["messages"])

    def compute_accuracy(self, render_messages):
        """Return the accuracy of `render_messages(text)` on rows that no run uses."""
        rows = self.make_rows(range(900_000, 900_400))
        return sum(self.answer_query(render_messages(text)) == gold for text, gold in rows) / len(
            rows
        )

    def build_config(self, server_url):
        """Return a config with default search settings, for a train.csv of `make_rows`."""
        model = {"engine": "openai", "name": "scripted", "base_url": server_url}
        return {
            "name": "colours",
            "data": {"train": "train.csv", "caps": {"test": 40}},
            "task": {"instruction": "Route the ticket.", "inputs": ["text"], "answer": "label"},
            "model": model,
            "teacher": model | {"name": TEACHER_MODEL},
        }

    def configure_project(self, project, row_count=500):
        """Make the `project` fixture run this task."""
        project.config_path.write_text(yaml.safe_dump(self.build_config(project.server.url)))
        project.save_rows(self.make_rows(range(row_count)))
        project.server.generate_response = self.generate_response


def _find_keywords(text):
    return list(dict.fromkeys(re.findall("|".join(KEYWORDS), text)))
