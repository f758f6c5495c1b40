"""The state that `init` refines while it recognizes a file's layout."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import pyarrow.parquet as pq

from explora.autoconfig.columns import ColumnSample, extract_columns
from explora.autoconfig.presets import ExportPreset
from explora.autoconfig.queries import extend_query
from explora.autoconfig.roles import ColumnOverrides
from explora.dataset.readers import Record
from explora.dataset.sources import SourceFile


@dataclass(frozen=True)
class TableSample:
    """Sampled `records`, which are the result of `preset.query` if there is one."""

    records: Sequence[Record]
    preset: ExportPreset
    overrides: ColumnOverrides
    class_names: Mapping[str, Sequence[str]]
    """The names of the class indices in each column that declares them."""

    @cached_property
    def columns(self) -> list[ColumnSample]:
        return extract_columns(self.records)

    @cached_property
    def field_names(self) -> list[str]:
        """The top-level fields of `records`, including empty ones."""
        return list(dict.fromkeys(name for record in self.records for name in record))

    @cached_property
    def answer_candidates(self) -> list[ColumnSample]:
        """The columns that neither `overrides` nor `preset` excludes from being the answer."""
        if self.overrides.answer:
            return [self.get_column(self.overrides.answer)]
        patterns = self.preset.answers or ["*"]
        return [column for column in self.columns if column.matches_name_patterns(patterns)]

    def get_column(self, name: str) -> ColumnSample:
        """Return the column or dotted field `name`, whose cells are None if it does not exist."""
        return ColumnSample.from_records(name, self.records)

    def extend_query(self, columns: Mapping[str, str], condition: str | None = None) -> str:
        """Return `preset.query` with the SQL expressions `columns` added or replacing others."""
        existing_names = set(map(str.casefold, self.field_names))
        replaced = {name: sql for name, sql in columns.items() if name.casefold() in existing_names}
        added = {name: sql for name, sql in columns.items() if name not in replaced}
        return extend_query(self.preset.query, replaced, added, condition)


def read_class_names(source: SourceFile) -> dict[str, list[str]]:
    """Return the class names of each column in the Hugging Face metadata of a Parquet file."""
    metadata = pq.read_schema(io.BytesIO(source.content)).metadata or {}
    class_names = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for name, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            with suppress(LookupError, TypeError):
                item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
                class_names[name] = list(map(str, item["names"]))
    return class_names
