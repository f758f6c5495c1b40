"""Load the presets in presets.yaml and the column name patterns in names.yaml."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from explora.config.base import ConfigSection
from explora.core.example import format_value
from explora.dataset.readers import Record
from explora.dataset.rows import MISSING_FIELD, get_field


class ExportPreset(ConfigSection):
    """How to read one tool's export format. presets.yaml documents the fields."""

    name: str = ""
    required_fields: Mapping[str, str] = {}
    query: str | None = None
    inputs: Sequence[str] = ("*",)
    required_inputs: Sequence[str] = ()
    extra_inputs: Sequence[str] = ()
    answers: Sequence[str] = ()
    renamed_answers: Mapping[str, str] = {}
    """The name that `query` gives to a column that the user may name as the answer."""
    ignore: Sequence[str] = ()
    instruction: str = ""
    notes: Sequence[str] = ()

    def matches_records(self, records: Sequence[Record]) -> bool:
        """Return whether `records` has every one of `required_fields`, with matching values."""
        for name, pattern in self.required_fields.items():
            cells = (
                cell for record in records if (cell := get_field(record, name)) is not MISSING_FIELD
            )
            if pattern:
                texts = set(map(format_value, cells)) - {""}
                if not (texts and all(re.fullmatch(pattern, text, re.DOTALL) for text in texts)):
                    return False
            elif next(cells, MISSING_FIELD) is MISSING_FIELD:
                return False
        return True


class AnswerPreset(ConfigSection):
    """The SQL that extracts an answer, and optionally a rationale, from the text around it."""

    pattern: str
    fraction_threshold: float
    answer: str
    rationale: str | None = None
    metric: str | None = None
    instruction: str = ""

    def matches_cells(self, cells: Sequence[object]) -> bool:
        """Return whether more than `fraction_threshold` of the non-empty `cells` match."""
        texts = [
            cell.strip() if isinstance(cell, str) else json.dumps(cell, default=str)
            for cell in cells
            if cell
        ]
        match_count = sum(bool(re.fullmatch(self.pattern, text, re.DOTALL)) for text in texts)
        return match_count > self.fraction_threshold * len(texts)


def find_export_preset(records: Sequence[Record]) -> ExportPreset:
    """Return the first preset that matches `records`, or an empty preset."""
    presets = map(ExportPreset.model_validate, _load_yaml("presets")["exports"])
    return next((preset for preset in presets if preset.matches_records(records)), ExportPreset())


def find_answer_preset(cells: Sequence[object]) -> AnswerPreset | None:
    """Return the first preset that matches the answer `cells`, or None."""
    presets = map(AnswerPreset.model_validate, _load_yaml("presets")["answers"])
    return next((preset for preset in presets if preset.matches_cells(cells)), None)


def is_role_name(role: str, name: str) -> bool:
    """Return whether names.yaml assigns `role` to the normalized column `name`."""
    return any(re.fullmatch(pattern, name) for pattern in _load_yaml("names")[role])


@cache
def _load_yaml(name: str) -> Any:
    return yaml.safe_load((files(__package__) / f"{name}.yaml").read_text("utf-8"))
