"""The `json` answer format: extraction, canonicalization and JSON Schema validation.

References in a schema are resolved only within that schema; nothing is fetched.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from explora._util.input_safety import exceeds_max_depth
from explora.core.example import format_value
from explora.parsing.base import AnswerFormat
from explora.parsing.entity_lists import normalize_record
from explora.parsing.wrappers import unwrap_record

# A bracket that is followed by JSON tokens, unlike those of "[10, 20)" and "{name".
_OPENING_BRACKET = re.compile(
    r"""\{(?=\s*+(?:["'}]|\w++\s*+:|\Z))"""
    r"""|(?<!\\)\[(?=[-+.,\deE\s]*+(?:["'{\[\]]|true|false|null|NaN|\Z))"""
)
# A JSON string, possibly unterminated, or a bracket outside of strings.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[{}\[\]]')

_CODE_FENCE = re.compile(r"^[ \t]{0,8}(?:```|~~~)", re.MULTILINE)
# The start of an object or of a list of objects, valid JSON or not.
_OBJECT_START = re.compile(r"\[?\s*\{\s*[\"']")
_MAX_BRACKETED_SPANS = 200


def check_schema(schema: Any) -> None:
    """Raise `ValueError` if `schema` is not a valid JSON Schema with only local references."""
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError(
            "not a JSON Schema: expected a mapping whose $schema, if present, is a string"
        )
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: at {error.json_path}, {error.message}") from None
    for reference in _iter_references(schema):
        if _resolve_reference(schema, reference) is None:
            raise ValueError(
                f"$ref {reference!r} does not resolve to a location in this schema, "
                "such as #/$defs/name; nothing is fetched"
            )


def find_schema_violation(schema: str, value: Any) -> str | None:
    """Describe the first violation of `schema` by `value`, or return None if it is valid."""
    try:
        error = next(_build_validator(schema).iter_errors(value), None)
    except RecursionError:
        return "the schema has an infinitely recursive $ref"
    return error and f"at {error.json_path}, {error.message[:200]}"


def order_keys_by_schema(value: Any, schema: Any, root: Any) -> Any:
    """Return `value` with keys in the order of `schema`, as constrained decoding requires.

    `root` is the schema in which references are resolved.
    """
    subschemas = list(_iter_subschemas(schema, root))
    if isinstance(value, list):
        items = {"anyOf": [subschema.get("items") for subschema in subschemas]}
        return [order_keys_by_schema(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    properties = {
        key: value_schema
        for subschema in subschemas
        for key, value_schema in subschema.get("properties", {}).items()
    }
    # "name" precedes the other undeclared keys because it determines them, as in a tool call.
    keys = dict.fromkeys([*properties, "name", *sorted(value)])
    return {
        key: order_keys_by_schema(value[key], properties.get(key), root)
        for key in keys
        if key in value
    }


def iter_bracketed_spans(text: str) -> Iterator[str]:
    """Yield each outermost bracketed span; an unclosed one extends to the end of `text`."""
    offset = 0
    while opening := _OPENING_BRACKET.search(text, offset):
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
            if not depth:
                yield text[opening.start() : (offset := token.end())]
                break
        else:
            yield text[opening.start() :]
            return


def canonicalize_json(text: str) -> str | None:
    """Return `text` as JSON with sorted keys and normalized values.

    Return None unless it is an object or a list in strict JSON without duplicate keys.
    """
    try:
        value = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
        if not isinstance(value, dict | list) or exceeds_max_depth(value):
            return None
        serialized = json.dumps(
            _normalize_value(value), ensure_ascii=False, sort_keys=True, allow_nan=False
        )
        serialized.encode()  # Raises for a lone surrogate, which cannot be stored.
    except ValueError, RecursionError:
        return None
    return serialized


class JsonFormat(AnswerFormat):
    """A JSON object or list, represented internally as canonical JSON text."""

    uses_full_response = True
    allows_multiline = True
    is_self_delimiting = True
    supports_labels = False
    supports_schema = True
    description = "a JSON object or list"

    def compute_key(self, text: str) -> str:
        if (record := canonicalize_json(text)) is None:
            return text
        return json.dumps(normalize_record(json.loads(record)), ensure_ascii=False)

    def is_bare_answer(self, text: str) -> bool:
        return canonicalize_json(text) is not None

    def render_instruction(self, show_labels: bool) -> str:
        if self.schema:
            return self.phrases.format_phrase("schema", self.schema)
        return self.phrases["json"]

    def convert_cell(self, cell: object) -> str:
        if isinstance(cell, dict | list):
            cell = json.dumps(cell, default=str)
        text = cell if isinstance(cell, str) else format_value(cell)
        return canonicalize_json(text) or _find_unique_json(text, fenced=True) or format_value(text)

    def format_answer(self, gold: str) -> str:
        if (text := canonicalize_json(gold)) is None:
            return gold
        schema = json.loads(self.schema or "{}")
        return json.dumps(
            order_keys_by_schema(json.loads(text), schema, schema), ensure_ascii=False
        )

    def extract_answer(self, text: str, is_explicit: bool) -> str | None:
        """Return the only JSON value in `text`, or None if it violates the schema."""
        answer = (
            canonicalize_json(text)
            or _find_unique_json(text, fenced=True)
            or _find_unique_json(text)
        )
        if answer and self.find_validation_error(answer):
            # Only a schema can show that an `answer` field is a wrapper and not part of the record.
            answer = canonicalize_json(json.dumps(unwrap_record(json.loads(answer))))
        return None if answer is None or self.find_validation_error(answer) else answer

    def parse_gold(self, gold: str) -> str | None:
        text = canonicalize_json(gold)
        return None if text is None or self.find_validation_error(text) else text

    def find_validation_error(self, gold: str) -> str:
        if not self.schema or (text := canonicalize_json(gold)) is None:
            return ""
        return find_schema_violation(self.schema, json.loads(text)) or ""

    def deserialize_answer(self, answer: str) -> Any:
        return json.loads(answer)


@cache
def _build_validator(schema_json: str) -> Any:
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(schema_json)
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def _iter_subschemas(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """Yield `schema` and all schemas that it references or combines, breadth first."""
    queue, visited_ids = [schema], set()
    while queue:
        if isinstance(subschema := queue.pop(0), dict) and id(subschema) not in visited_ids:
            visited_ids.add(id(subschema))
            yield subschema
            queue += [
                branch
                for keyword in ("allOf", "anyOf", "oneOf")
                for branch in subschema.get(keyword, ())
            ]
            queue.append(_resolve_reference(root, subschema.get("$ref", "")))


def _iter_references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from (
            reference
            for key in ("$ref", "$dynamicRef")
            if isinstance(reference := schema.get(key), str)
        )
        schema = list(schema.values())
    for child in schema if isinstance(schema, list) else ():
        yield from _iter_references(child)


def _resolve_reference(root: Any, reference: str) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not reference.startswith("#"):
        return None
    try:
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        target = resolver.lookup(reference).contents
    except Unresolvable, ValueError, TypeError:
        return None
    return target if isinstance(target, dict | bool) else None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("duplicate key in a JSON object")
    return record


def _normalize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_normalize_value, value))
    if isinstance(value, str):
        # Normalized like the rendered inputs, from which the model copies strings.
        return unicodedata.normalize("NFC", value).replace("\N{NO-BREAK SPACE}", " ")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _find_unique_json(text: str, fenced: bool = False) -> str | None:
    """Return the canonical JSON value in `text`, or None unless there is exactly one.

    If there is an object, other bracketed text such as `[1]` is ignored. With `fenced`, only code
    fences are searched.
    """
    if fenced:
        text = "\n".join(_CODE_FENCE.split(text)[1::2])
    spans = list(islice(iter_bracketed_spans(text), _MAX_BRACKETED_SPANS))
    if len(spans) == _MAX_BRACKETED_SPANS:
        return None
    object_spans = [span for span in spans if _OBJECT_START.match(span)]
    values = set(map(canonicalize_json, object_spans))
    if not values:
        values = set(filter(None, map(canonicalize_json, spans)))
    return values.pop() if len(values) == 1 else None
