"""The Synth dataset (Ye and Durrett, 2022): two-hop questions with verifiable explanations."""

import random
from collections.abc import Mapping
from itertools import product
from typing import Any

from explora.prompt.factuality import extract_claims, extract_content_words

NAMES = (  # noqa: SIM905
    "Alice Amir Anna Ben Carla Chen Clara David Diego Elena Emma Farah Felix Grace Hana Henry Ian "
    "Irene Ivan Jack Julia Karim Kate Laura Leo Lucy Marco Maya Nina Noah Olga Omar Paul Priya "
    "Rosa Ruth Sam Sofia Tara Tom Uma Victor Wendy Xavier Yara Yusuf Zoe"
).split()
VERBS = "admires,avoids,calls,follows,meets,teaches,trusts,visits,works with,writes to".split(",")  # noqa: SIM905
PROFESSIONS = "baker dentist driver farmer judge lawyer nurse painter pilot singer".split()  # noqa: SIM905


def generate_dataset(count: int, seed: int) -> dict[str, Any]:
    """Generate `count` questions in the authors' layout, where `title` is the explanation."""
    rng = random.Random(seed)
    return {"data": [_generate_record(rng) for _ in range(count)]}


def entails(inputs: Mapping[str, str], explanation: str, answer: str) -> bool:
    """Return whether `explanation` entails `answer`.

    It must claim that `answer` applies the question's verb to a person, and that this person has
    the question's profession. Configs reference this function by its import path.
    """
    *verb, profession = extract_content_words(inputs["question"])
    claims = extract_claims(explanation)
    expected_prefix = [*extract_content_words(answer), *verb]
    return any(
        claim[:-1] == expected_prefix and [claim[-1], profession] in claims for claim in claims
    )


def _generate_record(rng: random.Random) -> dict[str, Any]:
    names = rng.sample(NAMES, 8)
    relations = list(product(rng.sample(VERBS, 2), rng.sample(PROFESSIONS, 2)))
    chains = [
        [f"{subject} {verb} {target}.", f"{target} is a {profession}."]
        for (verb, profession), subject, target in zip(relations, names[:4], names[4:], strict=True)
    ]
    sentences = rng.sample([sentence for chain in chains for sentence in chain], 8)
    question = {"question": "Who {} a {}?".format(*relations[0]), "answers": [{"text": names[0]}]}
    paragraph = {"context": " ".join(sentences), "qas": [question]}
    return {"title": " ".join(chains[0]), "paragraphs": [paragraph]}
