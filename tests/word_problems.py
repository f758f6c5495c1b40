"""Rows with numeric answers, and scripted models whose accuracy depends on how they reason."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import yaml

from explora.prompt.published import PublishedPrompt

from scripted import LABELS, hash_to_unit_interval
from topics import TOPICS, generate_topic_response

REASONING_CUE = "step by step"
CAREFUL_MARKER = "I checked each step."
TEACHER_NAME = "teacher"


class Query(NamedTuple):
    """What a scripted model reads from one request."""

    number: int
    requests_reasoning: bool
    rationales: list[str]
    seed: int | None


@dataclass(frozen=True)
class WordProblemModel:
    """A scripted model with one accuracy for each way of responding.

    A token is a word, and a response is truncated at the request's `max_tokens`.
    """

    direct_accuracy: float
    zero_shot_accuracy: float
    explained_accuracy: float
    """The accuracy of reasoning after at least two exemplars with rationales that count."""
    careful_gain: float = 0
    """The gain if a rationale has `CAREFUL_MARKER`, which a sixth of the responses do."""
    has_independent_samples: bool = False
    reasoning_word_count: int = 60
    always_reasons: bool = False
    uses_labels: bool = False

    @property
    def best_accuracy(self):
        """The highest accuracy of a single call."""
        explained_accuracy = self.explained_accuracy + self.careful_gain
        return max(self.direct_accuracy, self.zero_shot_accuracy, explained_accuracy)

    def __call__(self, body):
        """Return the response to a request body, as (text, finish reason)."""
        if not (query := _parse_query(body)):
            return "Read the problem.", "stop"
        is_teacher = body.get("model") == TEACHER_NAME
        reasons = query.requests_reasoning or self.always_reasons
        seed = query.seed if self.has_independent_samples else None
        noise = hash_to_unit_interval("is correct", query.number, reasons, seed)
        error = 0
        if noise >= (0.95 if is_teacher else self.get_accuracy(query)):
            error = 1 + int(
                hash_to_unit_interval(query.number, seed) * (2 if self.uses_labels else 9)
            )
        answer = self.get_answer(query.number, error)
        if not reasons:
            return answer, "stop"
        marker = CAREFUL_MARKER if hash_to_unit_interval("careful", query.number) < 1 / 6 else ""
        steps = " ".join(["then"] * self.reasoning_word_count)
        words = f"Crate {query.number} is counted, {steps}. {marker}\nAnswer: {answer}".split(" ")
        is_truncated = len(words) > body["max_tokens"]
        return " ".join(words[: body["max_tokens"]]), "length" if is_truncated else "stop"

    def get_accuracy(self, query):
        if not (query.requests_reasoning or self.always_reasons):
            return self.direct_accuracy
        if len(query.rationales) < 2:
            return self.zero_shot_accuracy
        is_careful = any(CAREFUL_MARKER in rationale for rationale in query.rationales)
        return self.explained_accuracy + self.careful_gain * is_careful

    def get_answer(self, number, error=0):
        value = int(hash_to_unit_interval("answer", number) * 900) + error
        return LABELS[value % len(LABELS)] if self.uses_labels else str(value)

    def make_row(self, number):
        return [
            f"Count the {TOPICS[number % len(TOPICS)]} parts in crate {number}",
            self.get_answer(number),
        ]


MODELS = {
    "needs reasoning": WordProblemModel(0.2, 0.8, 0.8),
    "needs worked exemplars": WordProblemModel(0.4, 0.3, 0.85),
    "needs chosen rationales": WordProblemModel(0.2, 0.4, 0.55, careful_gain=0.3),
    "needs neither": WordProblemModel(0.75, 0.75, 0.75),
    "is harmed by reasoning": WordProblemModel(0.7, 0.4, 0.45),
    "needs a high limit": WordProblemModel(0.2, 0.8, 0.8, reasoning_word_count=700),
    "needs a vote": WordProblemModel(0.2, 0.6, 0.6, has_independent_samples=True),
    "labels, needs reasoning": WordProblemModel(0.45, 0.85, 0.85, uses_labels=True),
    "labels, needs worked exemplars": WordProblemModel(0.45, 0.45, 0.9, uses_labels=True),
    "labels, needs neither": WordProblemModel(0.75, 0.75, 0.75, uses_labels=True),
}


def configure_word_problems(project, model, budget=200, row_numbers=range(300)):
    """Make `project` run the default optimizer on word problems, with `model` behind its server."""
    config = yaml.safe_load(project.config_path.read_text())
    config["task"] |= {
        "instruction": "Solve it.",
        "metric": "exact" if model.uses_labels else "numeric",
    }
    project.config_path.write_text(yaml.safe_dump(config | {"search": {"budget": budget}}))
    project.save_rows([model.make_row(number) for number in row_numbers])
    project.server.generate_response = model
    project.server.count_completion_tokens = count_words


def count_words(text):
    return len(text.split())


def add_useless_reasoning(topic_model, word_count):
    """Return a response function of `topic_model` that writes `word_count` words when asked to."""

    def generate_response(body):
        answer = generate_topic_response(topic_model, body["messages"])
        if REASONING_CUE not in body["messages"][0]["content"]:
            return answer
        return f"{' '.join(['well'] * word_count)}\nAnswer: {answer.rpartition('Answer: ')[2]}"

    return generate_response


def compute_served_accuracy(prompt: PublishedPrompt, model, row_count=300):
    """Return the accuracy of `prompt.answer` on rows that no run uses."""

    def complete_request(request):
        sampling = request.sampling
        body = {"messages": request.prompt, "seed": request.seed} | sampling.to_dict()
        return model(body)[0]

    rows = map(model.make_row, range(9000, 9000 + row_count))
    return (
        sum(prompt.answer(complete_request, text=text) == gold for text, gold in rows) / row_count
    )


def list_reasoning_requests(server):
    return [body for body in server.requests if REASONING_CUE in body["messages"][0]["content"]]


def _parse_query(body):
    first_message, *_, last_message = [body["messages"][0], *body["messages"]]
    if not (match := re.fullmatch(r"Text: .* crate (\d+)", last_message["content"])):
        return None
    responses = [turn["content"] for turn in body["messages"] if turn["role"] == "assistant"]
    return Query(
        int(match[1]),
        REASONING_CUE in first_message["content"],
        [response for response in responses if "is counted" in response],
        body.get("seed") if body.get("temperature") else None,
    )
