"""The store's tables and the SQL types of their columns.

A table or a column may be added, since the views read older files by column name. Any other change
needs a new `STORE_FORMAT_VERSION` and an entry in `migrations.py`.
"""

STORE_FORMAT_VERSION = 1

TEXT = "TEXT"
TEXT_LIST = "TEXT[]"
BIGINT = "BIGINT"
DOUBLE = "DOUBLE"
BOOLEAN = "BOOLEAN"
TIMESTAMP = "TIMESTAMP"

# In write order: a referenced row is written before the rows that refer to it.
TABLE_COLUMNS: dict[str, dict[str, str]] = {
    "generations": {
        "key": TEXT,
        "run_id": TEXT,
        "phase": TEXT,
        "engine": TEXT,
        "model": TEXT,
        "revision": TEXT,
        "reported_model": TEXT,
        "sample": BIGINT,
        "text": TEXT,
        "cut_off": BOOLEAN,
        "logprob": DOUBLE,
        "prompt_tokens": BIGINT,
        "completion_tokens": BIGINT,
        "cost": DOUBLE,
        "created_at": TIMESTAMP,
        "cached_tokens": BIGINT,
        "seconds": DOUBLE,
    },
    "set_aside": {
        "key": TEXT,
        "run_id": TEXT,
        "reason": TEXT,
        "set_aside_at": TIMESTAMP,
    },
    "examples": {
        "example_id": TEXT,
        "name": TEXT,
        "split": TEXT,
        "input": TEXT,
        "answer": TEXT,
        "rationale": TEXT,
        "source": TEXT,
        "columns": TEXT,
        "seen_at": TIMESTAMP,
    },
    "subsets": {
        "subset_id": TEXT,
        "shots": BIGINT,
        "exemplar_ids": TEXT_LIST,
        "explanations": TEXT_LIST,
        "written_by": TEXT_LIST,
    },
    "prompts": {
        "prompt_id": TEXT,
        "instruction": TEXT,
        "label_display": TEXT,
        "explanation": TEXT,
        "labels": TEXT_LIST,
        "selector": TEXT,
        "shots": BIGINT,
        "pool": BIGINT,
        "exemplar_ids": TEXT_LIST,
        "decoder": TEXT,
        "wording": TEXT,
    },
    "losses": {
        "run_id": TEXT,
        "phase": TEXT,
        "role": TEXT,
        "subset_id": TEXT,
        "example_id": TEXT,
        "answer": TEXT,
        "loss": DOUBLE,
        "round": BIGINT,
        "scorer": TEXT,
        "label_source": TEXT,
        "model": TEXT,
        "decoder": TEXT,
        "generations": TEXT_LIST,
        "prompt_id": TEXT,
        "parts": TEXT,
    },
    "explanations": {
        "run_id": TEXT,
        "phase": TEXT,
        "role": TEXT,
        "subset_id": TEXT,
        "example_id": TEXT,
        "key": TEXT,
        "explanation": TEXT,
        "answer": TEXT,
        "loss": DOUBLE,
        "label_source": TEXT,
        "factuality": DOUBLE,
        "factual": BOOLEAN,
        "consistent": BOOLEAN,
    },
    "selections": {
        "run_id": TEXT,
        "rank": BIGINT,
        "subset_id": TEXT,
        "estimated_loss": DOUBLE,
        "examples": BIGINT,
        "published": BOOLEAN,
    },
    "predictions": {
        "run_id": TEXT,
        "input_key": TEXT,
        "generations": TEXT_LIST,
    },
    "audits": {
        "run_id": TEXT,
        "name": TEXT,
        "example_id": TEXT,
        "suggested": TEXT,
        "rank": BIGINT,
        "suspicion": DOUBLE,
        "belief": DOUBLE,
        "votes": BIGINT,
        "votes_against": BIGINT,
        "audited_at": TIMESTAMP,
    },
    "runs": {
        "run_id": TEXT,
        "name": TEXT,
        "command": TEXT,
        "method": TEXT,
        "model": TEXT,
        "status": TEXT,
        "error": TEXT,
        "started_at": TIMESTAMP,
        "finished_at": TIMESTAMP,
        "version": BIGINT,
        "test_accuracy": DOUBLE,
        "new_calls": BIGINT,
        "cached_calls": BIGINT,
        "cost": DOUBLE,
        "summary": TEXT,
        "config": TEXT,
    },
}
