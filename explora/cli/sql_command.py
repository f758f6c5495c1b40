"""`explora sql`: querying the store's views."""

import csv
import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from explora._util.input_safety import escape_formula
from explora.cli import CommandOutput
from explora.store.views import run_query


def run_sql(arguments: Namespace) -> CommandOutput:
    """Run a query, whose result is printed as a table, as CSV or as JSON records."""
    columns, rows = run_query(arguments.workspace, arguments.query)
    keys = _deduplicate_names(columns)
    records = [dict(zip(keys, map(_convert_to_json, row), strict=True)) for row in rows]
    print_rows = _print_csv if arguments.csv else _print_text_table
    return records, lambda _: print_rows(columns, rows)


def _deduplicate_names(columns: Sequence[str]) -> list[str]:
    """Number repeated names, which joins often produce, since JSON would keep only the last."""
    return [
        f"{name}_{repeat_count}" if (repeat_count := columns[:index].count(name)) else name
        for index, name in enumerate(columns)
    ]


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value


def _print_csv(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(escape_formula, row) for row in [columns, *rows])


def _print_text_table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    from explora.report.terminal import print_table

    print_table([list(columns), *([_format_cell(value) for value in row] for row in rows)])


def _format_cell(value: Any) -> str:
    return "" if value is None else str(round(value, 6) if isinstance(value, float) else value)
