"""Synthetic records in the export formats of annotation tools and benchmarks."""

import json

TEAMS = ["billing", "shipping", "account"]
ROW_COUNT = 150


def make_text(index):
    return f"Ann wrote to us about order {1000 + index}"


def get_team(index):
    return TEAMS[index % 3]


def get_teams(index):
    """Return two teams, in either order, for every fourth row, and otherwise one."""
    return (
        [get_team(index), get_team(index + 1 + index // 12 % 2)]
        if index % 4 == 0
        else [get_team(index)]
    )


def make_question(index):
    return f"Which of these is {index} plus {index % 4}?"


def make_options(index):
    return [str(index + step) for step in range(100, 104)]


def get_letter(index):
    return "ABCD"[index % 4]


def make_turns(index, response, roles=("system", "user", "assistant"), keys=("role", "content")):
    contents = ["Route it.", make_text(index), response]
    return [dict(zip(keys, pair, strict=True)) for pair in zip(roles, contents, strict=True)]


def make_tool_call(index, arguments):
    call = {"function": {"name": get_team(index), "arguments": json.dumps(arguments)}}
    return {"messages": [*make_turns(index, "")[:2], {"role": "assistant", "tool_calls": [call]}]}


def make_studio_result(kind, name, **value):
    return {"type": kind, "from_name": name, "to_name": "text", "value": value}


def make_studio_task(index, *annotations):
    """Build a Label Studio task. Each annotation is a list of results, or None if skipped."""
    return {
        "id": index,
        "annotations": [
            {"result": results or [], "was_cancelled": results is None} for results in annotations
        ],
        "predictions": [{"result": [make_studio_result("choices", "team", choices=["guess"])]}],
        "data": {"text": make_text(index), "ref": index},
        "created_at": f"2026-03-02T10:00:{index % 2:02}Z",
    }


def make_studio_min_record(index, **fields):
    timestamp = f"2026-03-0{index % 2 + 1}T10:00:00.480432Z"
    metadata = {
        "annotation_id": index,
        "annotator": index % 2,
        "created_at": timestamp,
        "lead_time": index / 7,
    }
    return {"id": index, "text": make_text(index), **metadata, **fields}


def make_prodigy_record(index, answer="accept", **fields):
    metadata = {
        "_input_hash": index,
        "_session_id": f"s-{index % 2}",
        "meta": {"source": f"a b c {index}"},
    }
    return {
        "text": make_text(index),
        "answer": "ignore" if index % 10 == 9 else answer,
        **metadata,
        **fields,
    }


def make_rasa_yaml():
    def build_examples(offset):
        return [
            make_text(index).replace("Ann", "[Ann](name)") for index in range(offset, ROW_COUNT, 3)
        ]

    block_examples = "".join(f"    - {line}\n" for line in build_examples(0))
    list_examples = "".join(f"  - text: |\n      {line}\n" for line in build_examples(1))
    json_entity_examples = "".join(f"    - {line}\n" for line in build_examples(2)).replace(
        "(name)", '{"entity": "a"}'
    )
    return (
        f'version: "3.1"\nnlu:\n- intent: billing\n  examples: |\n{block_examples}'
        "- synonym: bill\n  examples: |\n    - invoice\n"
        f"- intent: shipping\n  examples:\n{list_examples}"
        f"- intent: account\n  examples: |\n{json_entity_examples}"
        "stories:\n- story: hello\n  steps:\n  - intent: billing\n"
    )


def make_rasa_json():
    examples = [
        {"text": make_text(index), "intent": get_team(index), "entities": []}
        for index in range(ROW_COUNT)
    ]
    return json.dumps({"rasa_nlu_data": {"common_examples": examples, "regex_features": []}})
