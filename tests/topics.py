"""Rows whose label follows from a topic word, and scripted models that need different prompts."""

import random
import re

import yaml

from scripted import LABELS, hash_to_unit_interval

TOPICS = "otter glacier trumpet saffron turbine orchid falcon quartz lantern walnut canyon velvet"
TOPICS = TOPICS.split()
_QUERY_PATTERN = re.compile(r"Text: (.*)")


class TopicModel:
    """A scripted model that answers correctly with the probability that `get_accuracy` returns.

    It is called with the instruction, the exemplars as (text, answer) pairs, and the query's text.
    """

    def __call__(self, instruction, exemplars, query):
        gold_index = LABELS.index(self.get_gold_answer(query))
        noise = hash_to_unit_interval("is right", query, *self.get_noise_key(exemplars))
        is_correct = noise < self.get_accuracy(instruction, exemplars, query)
        return LABELS[(gold_index + (not is_correct)) % len(LABELS)]

    def get_accuracy(self, instruction, exemplars, query):
        raise NotImplementedError

    def propose_instruction(self, request):
        """Return the response to a teacher request."""
        return "Read the text and then name a colour."

    def get_gold_answer(self, query):
        return make_topic_row(int(re.search(r"\d+", query)[0]))[1]

    def get_noise_key(self, exemplars):
        """Return the values that, with the query, seed whether the answer is correct."""
        return exemplars


class ExemplarCopyingModel(TopicModel):
    """Copies the answer of the last exemplar on the query's topic, or else of the last exemplar."""

    def __call__(self, instruction, exemplars, query):
        _, answer = (_filter_by_topic(exemplars, query) or exemplars or [("", "red")])[-1]
        return answer


class CopyingOrGuessingModel(TopicModel):
    """Copies the answer of the last exemplar on the query's topic, or else is mostly wrong."""

    def __call__(self, instruction, exemplars, query):
        if same_topic := _filter_by_topic(exemplars, query):
            return same_topic[-1][1]
        return super().__call__(instruction, exemplars, query)

    def get_accuracy(self, instruction, exemplars, query):
        return 0.3


class StarSensitiveModel(TopicModel):
    """Needs a STAR among the first five exemplars, and fails if most share the query's topic."""

    def get_accuracy(self, instruction, exemplars, query):
        if 2 * len(_filter_by_topic(exemplars, query)) > len(exemplars):
            return 0.2
        return 0.45 + 0.5 * any("STAR" in text for text, _ in exemplars[:5])


class PromptInvariantModel(TopicModel):
    """Answers the same 80% of queries correctly under every prompt."""

    def get_accuracy(self, instruction, exemplars, query):
        return 0.8

    def get_noise_key(self, exemplars):
        return ()


class NoisyModel(PromptInvariantModel):
    """Has the same accuracy under every prompt, but fails on different queries."""

    def get_noise_key(self, exemplars):
        return exemplars


class InstructionSensitiveModel(PromptInvariantModel):
    """Is twice as accurate with the instruction that it proposes as the teacher."""

    def propose_instruction(self, request):
        return "Sure! Always answer carefully."

    def get_accuracy(self, instruction, exemplars, query):
        return 0.45 + 0.45 * ("carefully" in instruction)


def make_topic_row(number, topics=TOPICS, answers=LABELS):
    """Return the [text, answer] row with this `number`. Every seventh text ends in STAR."""
    topic_index = number % len(topics)
    marker = " STAR" if number % 7 == 0 else ""
    return [f"{topics[topic_index]} case {number}{marker}", answers[topic_index % len(answers)]]


def shuffle_answers(rows):
    """Return `rows` with their answers permuted, so that no text predicts its answer."""
    answers = random.Random(0).sample([answer for _, answer in rows], len(rows))
    return [[text, answer] for (text, _), answer in zip(rows, answers, strict=True)]


def configure_auto_search(project, model, rows=None, budget=300):
    """Make `project` run the default optimizer on `rows`, with `model` behind its server."""
    config = yaml.safe_load(project.config_path.read_text())
    project.config_path.write_text(yaml.safe_dump(config | {"search": {"budget": budget}}))
    project.save_rows(rows or [make_topic_row(number) for number in range(300)])
    project.server.generate_response = lambda body: generate_topic_response(model, body["messages"])


def generate_topic_response(model, messages):
    """Return the response of `model` to chat `messages` with a query or a teacher request."""
    *exemplar_matches, query_match = [
        _QUERY_PATTERN.match(message["content"])
        for message in messages
        if message["role"] == "user"
    ]
    if not query_match:
        return model.propose_instruction(messages[-1]["content"])
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    exemplars = [
        (match[1], answer) for match, answer in zip(exemplar_matches, answers, strict=True)
    ]
    return model(messages[0]["content"], exemplars, query_match[1])


def compute_prompt_accuracy(prompt, model, rows=None):
    """Return the accuracy of a `PromptSpec` on `rows`; by default, on rows that no run uses."""
    rows = rows or [make_topic_row(number) for number in range(9000, 9120)]
    queries = [{"text": text} for text, _ in rows]
    requests = map(
        prompt.template.render_messages, prompt.select_exemplars(queries), queries, strict=True
    )
    correct_count = sum(
        generate_topic_response(model, messages) == answer
        for messages, (_, answer) in zip(requests, rows, strict=True)
    )
    return correct_count / len(rows)


def _filter_by_topic(exemplars, query):
    return [(text, answer) for text, answer in exemplars if text.split()[0] == query.split()[0]]
