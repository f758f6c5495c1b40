"""Execution accuracy: score a SQL query by running it on a small synthetic database."""

import random
import re
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import count

CITIES = ["Oslo", "Lima", "Accra", "Hanoi", "Porto"]
CATEGORIES = ["tools", "toys", "books", "garden"]
YEARS = [2022, 2023, 2024]
MAX_PROGRESS_CALLBACKS = 200
INSTRUCTIONS_PER_CALLBACK = 1000
MAX_VALUE_BYTES = 10_000
READ_ONLY_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}


def same_rows(answer: str, gold: str) -> dict[str, float]:
    """Score 1 if `answer` returns the same rows as `gold`, in any order.

    The subscore `runs` is whether `answer` executes. A Markdown code fence is removed first.
    """
    code_block = re.search(r"```(?:sql\w*)?(.*?)```", answer, re.DOTALL)
    rows = _execute_query(code_block[1] if code_block else answer)
    return {"score": rows is not None and rows == _execute_query(gold), "runs": rows is not None}


def _execute_query(sql: str) -> Counter[object] | None:
    """Return the multiset of result rows, or None on an error.

    The query is untrusted model output, so it is read-only and its size and steps are limited.
    """
    with closing(_create_database()) as database:
        callback_counter = count()
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        database.set_progress_handler(
            lambda: next(callback_counter) > MAX_PROGRESS_CALLBACKS, INSTRUCTIONS_PER_CALLBACK
        )
        database.set_authorizer(_authorize_action)
        try:
            return Counter(database.execute(sql))
        except sqlite3.Error, ValueError:
            return None


def _authorize_action(action: int, *_: object) -> int:
    return sqlite3.SQLITE_OK if action in READ_ONLY_ACTIONS else sqlite3.SQLITE_DENY


def _create_database() -> sqlite3.Connection:
    rng = random.Random(0)
    rows_by_table = {
        "customers(id, name, city, age)": [
            (row_id, f"customer {row_id}", rng.choice(CITIES), age)
            for row_id, age in enumerate(rng.sample(range(18, 80), 40))
        ],
        "products(id, name, category, price, stock)": [
            (row_id, f"product {row_id}", rng.choice(CATEGORIES), price, rng.randrange(90))
            for row_id, price in enumerate(rng.sample(range(2, 99), 30))
        ],
        "orders(id, customer_id, product_id, quantity, year)": [
            (row_id, rng.randrange(40), rng.randrange(30), rng.randint(1, 9), rng.choice(YEARS))
            for row_id in range(150)
        ],
    }
    database = sqlite3.connect(":memory:")
    for table, rows in rows_by_table.items():
        placeholders = ", ".join("?" * len(rows[0]))
        database.execute(f"CREATE TABLE {table}")
        database.executemany(f"INSERT INTO {table} VALUES ({placeholders})", rows)
    return database
