"""Scaling of cache lookups and the documented SQL queries, for one model and task."""

import hashlib
import random
import re
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from explora.store import views
from explora.store.parquet import ARROW_SCHEMAS, Store
from explora.store.response_cache import ResponseCache

from speed.common import REPOSITORY_ROOT, Measurement, measure_seconds

LOSSES_PER_RUN = 20_000
KEYS_PER_LOOKUP = 64
PARTITION = "p"
OPEN_OPERATION = "Opening the response cache, once per run"
LOOKUP_OPERATION = "One round's cache lookup"
MAX_RATIOS = {OPEN_OPERATION: None, LOOKUP_OPERATION: 2}
MAX_QUERY_RATIO = 10
# A run evaluates 200 subsets on 100 of 1,000 examples each. No two losses share a generation.
ROW_QUERIES = {
    "generations": """SELECT md5(i::TEXT) AS key, 'search' AS phase, 'm' AS model, 'red' AS text,
        false AS cut_off, 200 AS prompt_tokens, 1 AS completion_tokens, 0 AS cost,
        day AS created_at FROM numbers""",
    "losses": """SELECT 'search' AS phase, 'candidate' AS role,
        md5((i // 100)::TEXT)[:16] AS subset_id, md5('p' || i // 100)[:16] AS prompt_id,
        md5(((i + i // 100 * 37) % 1000)::TEXT)[:16] AS example_id, 'gold' AS label_source,
        ['red', 'green', 'blue'][(1 + hash(i) % 3)::INT] AS answer, (hash(i) % 3 > 0)::INT AS loss,
        'm' AS model, [md5(i::TEXT)] AS generations FROM numbers""",
    "explanations": """SELECT 'test' AS phase, md5(i::TEXT) AS key, i % 2 = 0 AS factual,
        i % 3 = 0 AS consistent, (i % 5 > 2)::INT AS loss FROM numbers""",
    "subsets": """SELECT md5((i // 100)::TEXT)[:16] AS subset_id, 5 AS shots,
        [md5((hash(i, n) % 5000)::TEXT)[:16] FOR n IN range(5)] AS exemplar_ids
        FROM numbers WHERE i % 100 = 0""",
    "examples": """SELECT md5((i % 20000)::TEXT)[:16] AS example_id, 'red' AS answer,
        repeat(md5((i % 20000)::TEXT), 4) AS input, day AS seen_at FROM numbers LIMIT 7000""",
    "selections": """SELECT 1 + i // 100 % 200 AS rank, md5((i // 100)::TEXT)[:16] AS subset_id,
        0.4 AS estimated_loss FROM numbers WHERE i % 100 = 0 LIMIT 10""",
    "prompts": """SELECT md5('p' || i // 100)[:16] AS prompt_id, 'fixed' AS selector, 5 AS shots
        FROM numbers WHERE i % 100 = 0""",
    "runs": "SELECT 'n' AS name, 'kept' AS status, day AS started_at FROM numbers LIMIT 1",
}


def run_benchmark(directory: Path, small_run_count: int = 50) -> Iterator[Measurement]:
    """Yield each operation's latency after the store has grown to ten times `small_run_count`."""
    store = Store(directory)
    store.initialize_storage()
    large_run_count = 10 * small_run_count
    _write_runs(store, range(small_run_count))
    small_seconds = _time_operations(store, small_run_count)
    _write_runs(store, range(small_run_count, large_run_count))
    large_seconds = _time_operations(store, large_run_count)
    loss_count = small_run_count * LOSSES_PER_RUN
    for operation in small_seconds:
        yield Measurement(
            f"{operation}, on {10 * loss_count:,} losses against {loss_count:,}",
            1000 * large_seconds[operation],
            1000 * small_seconds[operation],
            "ms",
            max_ratio=MAX_RATIOS.get(operation, MAX_QUERY_RATIO),
        )


def _write_runs(store: Store, run_indices: range) -> None:
    connection = duckdb.connect()
    for run_index in run_indices:
        start, stop = run_index * LOSSES_PER_RUN, (run_index + 1) * LOSSES_PER_RUN
        numbers_query = f"""SELECT i, TIMESTAMP '2026-01-01' + INTERVAL {run_index} DAY AS day
                            FROM range({start}, {stop}) AS t(i)"""
        for table_name, row_query in ROW_QUERIES.items():
            relation = connection.sql(
                f"WITH numbers AS ({numbers_query}) "
                f"SELECT *, '{run_index}' AS run_id FROM ({row_query})"
            )
            schema = ARROW_SCHEMAS[table_name]
            columns = [
                name if name in relation.columns else f'NULL AS "{name}"' for name in schema.names
            ]
            table = relation.project(", ".join(columns)).to_arrow_table().cast(schema)
            table_directory = store.directory / table_name
            if table_name == "generations":
                table_directory /= PARTITION
            table_directory.mkdir(exist_ok=True)
            pq.write_table(table, table_directory / f"{run_index}.parquet", compression="zstd")


def _time_operations(store: Store, run_count: int) -> dict[str, float]:
    start_time = time.perf_counter()
    cache = ResponseCache(store, PARTITION)
    seconds = {OPEN_OPERATION: time.perf_counter() - start_time}

    rng = random.Random(0)
    seconds[LOOKUP_OPERATION] = statistics.median(
        _time_lookup(cache, run_count, rng) for _ in range(25)
    )

    sql_page = (REPOSITORY_ROOT / "docs" / "sql.md").read_text()
    for title, sql in re.findall(r"### (.+?)\n.*?```sql\n(.*?)```", sql_page, re.DOTALL):
        run_query = partial(views.run_query, store.workspace, sql)
        durations = [measure_seconds(run_query) for _ in range(3)]
        seconds[f'The query "{title}"'] = statistics.median(durations)
    return seconds


def _time_lookup(cache: ResponseCache, run_count: int, rng: random.Random) -> float:
    """Time a lookup in which half of the keys are misses, and half are hits in one random run."""
    hit_count = KEYS_PER_LOOKUP // 2
    start = rng.randrange(run_count) * LOSSES_PER_RUN
    numbers = [*rng.sample(range(start, start + LOSSES_PER_RUN), hit_count), *range(-hit_count, 0)]
    keys = [hashlib.md5(str(number).encode()).hexdigest() for number in numbers]
    start_time = time.perf_counter()
    completions = cache.find_completions(keys)
    seconds = time.perf_counter() - start_time
    assert len(completions) == hit_count
    return seconds
