"""Read a workspace through the public API and CLI, for recording and for comparison."""

import hashlib
import io
import json
from contextlib import redirect_stdout

import explora
from explora.cli import main


def run_cli_json(*arguments):
    """Run a command with `--json`, assert exit status 0, and return the parsed output."""
    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(output.getvalue())


def run_query(workspace, sql):
    return run_cli_json("sql", sql, "--workspace", workspace)


def hash_view(workspace, view, columns):
    """Hash the values of `columns` (name to SQL type), independently of row order and time zone."""
    expressions = [
        f'epoch_us("{name}")' if sql_type.startswith("TIMESTAMP") else f'"{name}"'
        for name, sql_type in columns.items()
    ]
    rows = run_query(workspace, f"SELECT {', '.join(expressions)} FROM {view}")
    lines = sorted(json.dumps(list(row.values())) for row in rows)
    return {"row_count": len(rows), "sha256": hashlib.sha256("\n".join(lines).encode()).hexdigest()}


def snapshot_views(workspace):
    """Return the columns, row count and content hash of every view."""
    snapshot = {}
    for view in (row["name"] for row in run_query(workspace, "SHOW TABLES")):
        description = run_query(workspace, f"DESCRIBE {view}")
        columns = {row["column_name"]: row["column_type"] for row in description}
        snapshot[view] = {"columns": columns, **hash_view(workspace, view, columns)}
    return snapshot


def trace_answer(prompt_path, query):
    """Return the answer to `query` and the requests sent, given a constant response."""
    requests = []

    def record_request(request):
        requests.append(request.prompt)
        return "Answer: blue"

    return {
        "answer": explora.load(prompt_path).answer(record_request, text=query),
        "requests": requests,
    }


def compute_prompt_ids(config_path):
    """Return the `prompt_id` that `evaluate` computes for each stored version of a config."""
    directory = config_path.parent / "workspace" / config_path.stem
    return {
        f"{directory.name}/{path.name}": explora.evaluate(config_path, prompts=[path])[0][
            "prompt_id"
        ]
        for path in sorted(directory.glob("prompt.*.json"))
    }
