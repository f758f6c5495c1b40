"""Append-only Parquet tables of responses and losses, and the SQL views over them."""
