"""Compose the `data.query` of a proposed config."""

from collections.abc import Mapping

from explora.dataset.readers import quote_sql_identifier


def extend_query(
    query: str | None,
    replaced_columns: Mapping[str, str] | None = None,
    added_columns: Mapping[str, str] | None = None,
    condition: str | None = None,
) -> str:
    """Return a query over the result of `query`, or over the file if `query` is None.

    Both mappings go from a column name to its SQL expression.
    """
    replacements = ", ".join(_format_aliases(replaced_columns or {}))
    expressions = [
        f"* REPLACE ({replacements})" if replacements else "*",
        *_format_aliases(added_columns or {}),
    ]
    columns = ",\n    ".join(expressions)
    select = (
        f"SELECT {columns}\nFROM ({query.strip()})"
        if query
        else f"SELECT rowid, {columns}\nFROM data"
    )
    return f"{select}\nWHERE {condition}" if condition else select


def _format_aliases(columns: Mapping[str, str]) -> list[str]:
    return [f"{sql} AS {quote_sql_identifier(name)}" for name, sql in columns.items()]
