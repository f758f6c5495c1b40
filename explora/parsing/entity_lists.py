"""Comparison of JSON answers whose lists of entities may be in any order."""

import json
import re
from typing import Any

from explora.core.json_fields import FieldPath, iter_json_fields
from explora.parsing.characters import fold_characters

# The key of a list whose order carries no meaning.
_UNORDERED_LIST_KEY = re.compile(
    r"(?:.*_)?(?:entities|ents|spans|mentions|annotations|relations|triples|triplets|slots|aspects"
    r"|keywords|people|persons?|per|organi[sz]ations?|orgs?|companies|locations?|loc|misc)"
)
# The key of a list whose order is part of the answer, whatever its items are.
_ORDERED_LIST_KEY = re.compile(r"step|rank|sorted|ordered|sequence|route|path|tokens|calls")
_TYPE_KEYS = {"label", "labels", "type", "entity_type", "entity_group", "category", "tag", "slot"}
_TYPE_KEYS |= {"entity", "class", "kind", "relation", "predicate", "polarity", "sentiment"}
_MENTION_KEYS = {"text", "span", "mention", "entity", "name", "value", "word", "phrase", "term"}
_MENTION_KEYS |= {"start", "start_offset", "surface", "subject", "head", "aspect", "entity_text"}
_MISSING_ENTITY = float("nan")
"""The placeholder for a gold entity without a counterpart. No parsed answer contains NaN."""
_MAX_ALIGNED_PAIRS = 40_000


def normalize_record(value: Any, key: str = "") -> Any:
    """Return `value` with typographic variants folded and its entity lists sorted."""
    if isinstance(value, dict):
        return {name: normalize_record(item, name) for name, item in value.items()}
    if isinstance(value, list):
        items = [normalize_record(item) for item in value]
        return sorted(items, key=_serialize) if _is_entity_list(items, key) else items
    return fold_characters(value) if isinstance(value, str) else value


def align_fields(answer: Any, gold: Any) -> tuple[dict[FieldPath, str], dict[FieldPath, str]]:
    """Return the leaf fields of `answer` and `gold`, with corresponding entities at equal paths."""
    gold = normalize_record(gold)
    answer_fields = iter_json_fields(_align_record(normalize_record(answer), gold))
    return (
        {path: value for path, value in answer_fields if value != _serialize(_MISSING_ENTITY)},
        dict(iter_json_fields(gold)),
    )


def _align_record(answer: Any, gold: Any, key: str = "") -> Any:
    """Return `answer` with each entity at the index of the most similar entity of `gold`."""
    if isinstance(answer, dict) and isinstance(gold, dict):
        return {name: _align_record(item, gold.get(name), name) for name, item in answer.items()}
    if not (isinstance(answer, list) and isinstance(gold, list)):
        return answer
    is_one_field = key and not any(isinstance(item, dict) for item in gold)
    if answer and _is_entity_list(gold, key) and not is_one_field:
        answer = _match_entities(answer, gold)
    return [*map(_align_record, answer, gold, strict=False), *answer[len(gold) :]]


def _is_entity_list(items: list[Any], key: str) -> bool:
    if _ORDERED_LIST_KEY.search(key := key.lower()):
        return False
    return bool(_UNORDERED_LIST_KEY.fullmatch(key)) or all(map(_is_entity, items))


def _is_entity(item: Any) -> bool:
    """Return whether `item` is an object with a mention and its type, or such a pair."""
    if isinstance(item, list):  # spaCy's [start, end, label]
        return list(map(type, item)) == [int, int, str]
    keys = {key.lower() for key in item} if isinstance(item, dict) else set()
    type_keys, mention_keys = keys & _TYPE_KEYS, keys & _MENTION_KEYS
    return bool(type_keys and mention_keys) and len(type_keys | mention_keys) > 1


def _match_entities(answer: list[Any], gold: list[Any]) -> list[Any]:
    """Pair the entities greedily, by descending fraction of equal fields."""
    if len(answer) * len(gold) > _MAX_ALIGNED_PAIRS:
        return answer
    answer_fields, gold_fields = (
        [set(iter_json_fields(item, (0,))) for item in items] for items in (answer, gold)
    )
    pairs = sorted(
        (-len(fields & other_fields) / len(fields | other_fields), answer_index, gold_index)
        for answer_index, fields in enumerate(answer_fields)
        for gold_index, other_fields in enumerate(gold_fields)
    )
    unmatched, matched = dict(enumerate(answer)), {}
    for _, answer_index, gold_index in pairs:
        if answer_index in unmatched and gold_index not in matched:
            matched[gold_index] = unmatched.pop(answer_index)
    aligned = [matched.get(index, _MISSING_ENTITY) for index in range(len(gold))]
    return [*aligned, *unmatched.values()]


def _serialize(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
