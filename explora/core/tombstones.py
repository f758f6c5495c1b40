"""Recognition of erased rows, and of their duplicates, from hashes of their inputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypedDict

from explora._util.hashing import compute_digest
from explora.core.example import Inputs, compute_input_key, normalize_text

_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_SEPARATOR = re.compile(r"[\W_]+")
_NUMERIC_OPERATOR = re.compile(r"[.:]| ?[*/] ?| - ")


class InputSignature(TypedDict):
    """The hashes of a row's inputs, as `compute_value_hash` gives them. It contains no text."""

    fields: dict[str, str]
    """The hash of each input, by normalized input name."""
    text: str
    """The hash of the joined inputs."""
    unique: list[str]
    """The names of the inputs whose value no other row had, which identify the row alone."""


def compute_value_hash(value: str) -> str:
    """Return a hash of `value` that ignores case, spacing and punctuation.

    Symbols, and punctuation that changes a number, are significant: `3.5`, `35` and `-35` differ.
    A value that has only punctuation is hashed with it.
    """
    text = normalize_text(value)
    return compute_digest(
        _SEPARATOR.sub(_reduce_separator, _THOUSANDS_SEPARATOR.sub("", text)) or text
    )


def compute_signature(inputs: Inputs, unique_names: Collection[str] = ()) -> InputSignature:
    """Return the signature of `inputs`, of which `unique_names` identify the row alone."""
    fields = {normalize_text(name): compute_value_hash(value) for name, value in inputs.items()}
    text_hash = (
        next(iter(fields.values()))
        if len(inputs) == 1
        else compute_value_hash(" ".join(inputs.values()))
    )
    return {"fields": fields, "text": text_hash, "unique": sorted(unique_names)}


def is_same_row(erased: InputSignature, other: InputSignature) -> bool:
    """Return whether `other` is the `erased` row or a duplicate, perhaps under other inputs."""
    erased_fields, other_fields = erased["fields"], other["fields"]
    if erased_fields.keys() == other_fields.keys():
        return erased_fields == other_fields
    shared_names = erased_fields.keys() & other_fields.keys()
    if not shared_names:
        return erased["text"] == other["text"]
    if list(erased_fields.values()) == list(other_fields.values()):  # A column was renamed.
        return True
    return not shared_names.isdisjoint(erased["unique"]) and all(
        erased_fields[name] == other_fields[name] for name in shared_names
    )


@dataclass(frozen=True)
class ErasedRows:
    """The erased rows of a workspace."""

    signatures_by_key: Mapping[str, Sequence[InputSignature] | None] = field(default_factory=dict)
    """The signatures of the erased rows that have each input key.

    An empty sequence matches every row with that key. None, in a tombstone of an earlier release,
    also matches every row that has the key as one of its inputs.
    """

    def __bool__(self) -> bool:
        return bool(self.signatures_by_key)

    def contains_row(self, inputs: Inputs) -> bool:
        """Return whether the row with `inputs` is erased, or duplicates an erased row."""
        if not self:
            return False
        key = compute_input_key(inputs.values())
        if key in self.signatures_by_key and not self.signatures_by_key[key]:
            return True
        if self._field_keys and not self._field_keys.isdisjoint(
            compute_input_key([value]) for value in inputs.values() if value
        ):
            return True
        if not self._signatures_by_hash:
            return False
        signature = compute_signature(inputs)
        return any(
            is_same_row(erased, signature)
            for value_hash in {signature["text"], *signature["fields"].values()}
            for erased in self._signatures_by_hash.get(value_hash, ())
        )

    @cached_property
    def _field_keys(self) -> set[str]:
        return {key for key, signatures in self.signatures_by_key.items() if signatures is None}

    @cached_property
    def _signatures_by_hash(self) -> dict[str, list[InputSignature]]:
        signatures_by_hash = defaultdict(list)
        for signatures in self.signatures_by_key.values():
            for signature in signatures or ():
                for value_hash in {signature["text"], *signature["fields"].values()}:
                    signatures_by_hash[value_hash].append(signature)
        return signatures_by_hash


def _reduce_separator(match: re.Match[str]) -> str:
    """Return the significant part of a run of characters that are neither letters nor digits."""
    separator, text = match[0], match.string
    previous = text[max(match.start() - 1, 0) : match.start()]
    following = text[match.end() : match.end() + 1]
    if separator == " ":
        return " " if previous.isdigit() and following.isdigit() else ""
    significant = "".join(
        character for character in separator if unicodedata.category(character)[0] in "SM"
    )
    if separator[0] == "#" and previous.isalpha() and not following.isdigit():  # as in C#
        significant += "#"
    if previous.isdigit() and "%" in separator:
        significant += "%"
    if not following.isdigit():
        return significant
    if previous.isdigit():
        significant += separator.strip() if _NUMERIC_OPERATOR.fullmatch(separator) else " "
    has_minus_sign = separator.endswith("-") and (len(separator) > 1 or not previous)
    return significant + "-" * has_minus_sign
