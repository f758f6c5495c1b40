"""Unwrapping of an answer that a model put in a JSON object or after a field name."""

import json
import re
from typing import NamedTuple

_ANSWER_FIELDS = frozenset({"answer", "finalanswer", "correctanswer"})
_RESULT_FIELDS = {"label", "labels", "category", "categories", "class"}
_RESULT_FIELDS |= {"classification", "result", "output", "prediction", "response"}
_RESULT_FIELDS |= {"choice", "option", "letter", "tags", "verdict"}
_COMMENTARY_FIELDS = {"reasoning", "reason", "reasons", "explanation", "rationale"}
_COMMENTARY_FIELDS |= {"thought", "thoughts", "thinking", "analysis", "steps"}
_COMMENTARY_FIELDS |= {"justification", "confidence"}
_OBJECT_START = re.compile(r"\{\s{0,40}[\"'][^\"'\n]{1,60}[\"']\s{0,8}:")
# A quoted string, which may span lines; a bracket, colon or comma; or an unquoted value.
_JSON_TOKEN = re.compile(
    r""""(?:[^"\\]|\\.)*+"|(?<!\w)'(?:[^'\\]|\\.)*+'|[{}\[\]:,]|[^\s{}\[\]:,"']++|["']""", re.DOTALL
)
# A JSON escape. Models leave LaTeX unescaped, so \frac, \boxed, \times and the like are none.
_JSON_ESCAPE = re.compile(
    r"(?:\\u[0-9a-fA-F]{4})++|\\(?!(?:text|times|theta|tfrac|tan|right|rho|neq))[\"'\\/nrt]"
)
_FIELD_NAME = re.compile(
    r"\s*+[_`#]{0,4} ?([A-Za-z_ ]{3,30}?)[_`]{0,2}[:\uff1a][_`]{0,2}\s*+(?=\S)"
)
_CONFIDENCE_LINE = re.compile(r"\nconfidence(?: score| level)?:.{0,40}$", re.I | re.M)
_MAX_OBJECTS = 20


class JsonWrapper(NamedTuple):
    """A JSON object around an answer."""

    value: str | None
    """The answer field's text; None if it is missing, incomplete, null or given inconsistently."""
    start: int
    end: int


def find_json_wrapper(text: str, answer_marker: str, is_open_ended: bool) -> JsonWrapper | None:
    """Return the JSON object in `text` that wraps the answer, or None if there is none.

    If `is_open_ended`, an object can itself be the answer, so it is a wrapper only if it has
    nothing but an answer field and commentary.
    """
    wrappers, offset = [], 0
    for _ in range(_MAX_OBJECTS):
        if not (opening := _OBJECT_START.search(text, offset)):
            break
        fields, offset = _parse_fields(text, opening.start())
        fields = [field for field in fields if field[0] not in _COMMENTARY_FIELDS]
        names = {name for name, _ in fields}
        answer_names = names & {*_ANSWER_FIELDS, _normalize_name(answer_marker)}
        if is_open_ended and not (answer_names and names == answer_names):
            continue
        is_whole_response = not (text[: opening.start()] + text[offset:]).strip("`json \n")
        answer_names = answer_names or names & _RESULT_FIELDS
        if answer_names or is_whole_response:
            values = {value for name, value in fields if name in (answer_names or names)}
            value = values.pop() if len(values) == 1 else None
            wrappers.append(JsonWrapper(value, opening.start(), offset))
    if len({wrapper.value for wrapper in wrappers}) > 1:
        return wrappers[-1]._replace(value=None)
    return wrappers[-1] if wrappers else None


def unwrap_record(record: object) -> object:
    """Return the answer field of a parsed `record` that otherwise has only commentary, or None."""
    if not isinstance(record, dict):
        return None
    keys = [key for key in record if _normalize_name(key) not in _COMMENTARY_FIELDS]
    is_wrapper = len(keys) == 1 and _normalize_name(keys[0]) in _ANSWER_FIELDS | _RESULT_FIELDS
    return record[keys[0]] if is_wrapper else None


def strip_field_name(text: str) -> str:
    """Remove a leading generic field name, such as `Label:` or `Output:`, from `text`."""
    match = _FIELD_NAME.match(text)
    return text[match.end() :] if match and _normalize_name(match[1]) in _RESULT_FIELDS else text


def strip_confidence_lines(text: str) -> str:
    """Remove the lines of `text` that rate an earlier answer, such as `Confidence: 0.9`."""
    return _CONFIDENCE_LINE.sub("", text)


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _parse_fields(text: str, start: int) -> tuple[list[tuple[str, str | None]], int]:
    """Return the complete top-level fields of the object at `start`, and its end offset.

    Unlike `json.loads`, this accepts single quotes, raw newlines, LaTeX and a truncated end.
    """
    fields: list[tuple[str, str | None]] = []
    depth, name, previous_token, value_start = 0, None, "", start
    for match in _JSON_TOKEN.finditer(text, start):
        token = match[0]
        if depth == 1 and token == ":" and previous_token[0] in "\"'":
            name, value_start = _normalize_name(previous_token), match.end()
        elif depth == 1 and token in (",", "}") and name is not None:
            if token == "}" or not text[match.end() : match.end() + 1].isdigit():  # as in 1,250
                fields.append((name, _decode_value(text[value_start : match.start()].strip())))
                name = None
        elif token in ('"', "'") and not text[match.start() - 1].isalnum():
            break  # The string is never closed.
        depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token, 0)
        if not depth:
            return fields, match.end()
        previous_token = token
    if name is not None:
        value = text[value_start:].strip()
        is_closed_string = len(value) > 1 and value[0] == '"' and value == previous_token
        fields.append((name, _decode_value(value) if is_closed_string else None))
    return fields, len(text)


def _decode_value(literal: str) -> str | None:
    if literal in ("", "null", "None") or literal.startswith("{"):
        return None
    if literal[0] not in "\"'":
        return literal
    decoded = _JSON_ESCAPE.sub(
        lambda escape: "'" if escape[0] == "\\'" else json.loads(f'"{escape[0]}"'), literal[1:-1]
    )
    return decoded.encode(errors="replace").decode()  # A lone surrogate cannot be stored.
