"""The source of stored timestamps."""

from datetime import UTC, datetime


def get_utc_now() -> datetime:
    """Return the current UTC time as a naive datetime, which all Parquet readers display alike."""
    return datetime.now(UTC).replace(tzinfo=None)
