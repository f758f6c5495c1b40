"""Rationales taken from the correct responses of a model, for use in exemplars."""

from collections.abc import Iterable
from dataclasses import replace

from explora.core.example import Example
from explora.dataset.redaction import Redactor
from explora.evaluation.records import ExampleResult
from explora.experiment.experiment import ExemplarCandidates
from explora.parsing.answer_extraction import strip_final_answer
from explora.parsing.normalization import tokenize_words

MAX_RATIONALE_TOKENS = 512
"""A longer response is not harvested, since every query would pay for it."""


class RationaleStore:
    """The unpinned rows of `candidates` that have a generated rationale, one for each row."""

    def __init__(self, candidates: ExemplarCandidates, redactor: Redactor) -> None:
        self._candidates = candidates
        self._redactor = redactor
        self._eligible_ids = {row.id for row in candidates.rows} - set(candidates.pinned_ids)
        self._rows_by_id: dict[str, Example] = {}

    @property
    def rows(self) -> list[Example]:
        """The rows with their rationales, in the order in which they were added."""
        return list(self._rows_by_id.values())

    def add_rows(self, rows: Iterable[Example]) -> None:
        """Add each of `rows` that has a generated rationale and is a candidate without one."""
        for row in rows:
            if row.rationale_model and row.id in self._eligible_ids:
                exemplar = self._redact_explained_row(row)
                if self._candidates.is_allowed(exemplar):
                    self._rows_by_id.setdefault(row.id, exemplar)

    def harvest_results(self, results: Iterable[ExampleResult], model_name: str) -> None:
        """Add the rationales in `results`, which are responses of the model `model_name`."""
        explained_rows = (
            extract_explained_example(result, model_name)
            for result in results
            if len(result.generations) == 1
            and result.completions[0].completion_tokens <= MAX_RATIONALE_TOKENS
        )
        self.add_rows(filter(None, explained_rows))

    def build_candidates(self, max_count: int) -> ExemplarCandidates:
        """Return the pins and up to `max_count` of `rows` as the candidates of a subset search."""
        pins = self._candidates.pinned_exemplars
        return self._candidates.with_rows([*pins, *self.rows[:max_count]])

    def _redact_explained_row(self, row: Example) -> Example:
        """Return `row` as an exemplar. The response to an original query quotes its identifiers."""
        redacted_row = self._candidates.redacted_rows_by_id.get(row.id)
        if redacted_row is None or row.is_redacted:
            return row
        rationale = self._redactor.redact_row(row).rationale
        return replace(redacted_row, rationale=rationale, rationale_model=row.rationale_model)


def extract_explained_example(result: ExampleResult, model_name: str) -> Example | None:
    """Return the example with the response's rationale, if that reaches the gold answer."""
    if result.loss != 0 or result.completions[0].truncated:
        return None
    rationale = strip_final_answer(result.generations[0].explanation)
    # A text that is no longer than the answer only repeats it.
    if len(tokenize_words(rationale)) <= len(tokenize_words(result.answer or "")):
        return None
    return replace(result.example, rationale=rationale, rationale_model=model_name)
