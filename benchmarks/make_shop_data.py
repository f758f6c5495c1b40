"""Write data/shop.csv: questions and their SQL, filled in from model-written templates."""

import csv
import random
import runpy
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
SHOP_CONSTANTS = runpy.run_path(str(DATA_DIRECTORY / "shop_metric.py"))
ROWS_PER_PATTERN = 3

# For each table: a filter's description, its WHERE condition, and the values of its parameter.
FILTERS: dict[str, list[tuple[str, str, Sequence[object]]]] = {
    "customers": [
        ("customers who live in {}", "city = '{}'", SHOP_CONSTANTS["CITIES"]),
        ("customers outside {}", "city != '{}'", SHOP_CONSTANTS["CITIES"]),
        ("customers older than {}", "age > {}", range(25, 65, 5)),
        ("customers younger than {}", "age < {}", range(30, 70, 5)),
    ],
    "products": [
        ("products in the category {}", "category = '{}'", SHOP_CONSTANTS["CATEGORIES"]),
        ("products that cost more than {}", "price > {}", range(20, 80, 10)),
        ("products cheaper than {}", "price < {}", range(20, 80, 10)),
        ("products with at least {} in stock", "stock >= {}", range(20, 70, 10)),
    ],
    "orders": [
        ("orders from {}", "year = {}", SHOP_CONSTANTS["YEARS"]),
        ("orders of more than {} items", "quantity > {}", range(2, 8)),
        (
            "orders by customers in {}",
            "customer_id IN (SELECT id FROM customers WHERE city = '{}')",
            SHOP_CONSTANTS["CITIES"],
        ),
        (
            "orders for products in the category {}",
            "product_id IN (SELECT id FROM products WHERE category = '{}')",
            SHOP_CONSTANTS["CATEGORIES"],
        ),
    ],
}
NUMERIC_COLUMNS = {"customers": ["age"], "products": ["price", "stock"], "orders": ["quantity"]}
AGGREGATE_FUNCTIONS = {"average": "AVG", "highest": "MAX", "lowest": "MIN", "total": "SUM"}


def iter_question_templates(table: str) -> Iterator[tuple[str, str, str]]:
    """Yield each question template, its SELECT expression, and the clauses that follow WHERE."""
    yield "How many {} are there?", "COUNT(*)", ""
    yield "List the ids of the {}.", "id", ""
    for column, (adjective, function) in product(
        NUMERIC_COLUMNS[table], AGGREGATE_FUNCTIONS.items()
    ):
        yield f"What is the {adjective} {column} of the {{}}?", f"{function}({column})", ""
    if table != "orders":
        column = NUMERIC_COLUMNS[table][0]
        yield "Name the {}.", "name", ""
        yield (
            f"Of the {{}}, name the one with the top {column}.",
            "name",
            f" ORDER BY {column} DESC LIMIT 1",
        )


def generate_rows(rng: random.Random) -> Iterator[tuple[str, str, int]]:
    """Yield (question, SQL, pattern id) rows. A pattern is one filter in one question template."""
    patterns = [
        (table, row_filter, question_template)
        for table, row_filters in FILTERS.items()
        for row_filter, question_template in product(row_filters, iter_question_templates(table))
    ]
    for pattern_id, (table, row_filter, question_template) in enumerate(patterns):
        description, condition, values = row_filter
        question, expression, suffix = question_template
        for value in rng.sample(values, ROWS_PER_PATTERN):
            sql = f"SELECT {expression} FROM {table} WHERE {condition.format(value)}{suffix}"
            yield question.format(description.format(value)), sql, pattern_id


def main() -> None:
    with (DATA_DIRECTORY / "shop.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["question", "sql", "pattern"])
        writer.writerows(generate_rows(random.Random(0)))


if __name__ == "__main__":
    main()
