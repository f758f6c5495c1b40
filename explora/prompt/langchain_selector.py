"""An adapter from a published prompt's exemplar selection to LangChain's few-shot templates."""

from collections.abc import Callable
from typing import Any, NoReturn

from langchain_core.example_selectors import BaseExampleSelector

from explora.core.errors import InputError
from explora.core.example import Example, Exemplars
from explora.prompt.template import PromptTemplate


class LangChainExampleSelector(BaseExampleSelector):
    """A read-only selector that calls `select_exemplars` with a query's inputs as keywords."""

    def __init__(
        self, template: PromptTemplate, select_exemplars: Callable[..., Exemplars]
    ) -> None:
        self._template = template
        self._select_exemplars = select_exemplars

    def select_examples(self, input_variables: dict[str, Any]) -> list[dict[str, str]]:
        """Return the template variables of each exemplar that the query is shown.

        A chain passes all of its variables, so those that are not task inputs are ignored.
        """
        inputs = {
            name: value for name, value in input_variables.items() if name in self._template.inputs
        }
        return list(map(self._build_variables, self._select_exemplars(**inputs)))

    def add_example(self, example: dict[str, str]) -> NoReturn:
        """Raise `InputError`, because a published prompt is immutable."""
        raise InputError("a published prompt does not change; add the row to its data")

    def _build_variables(self, exemplar: Example) -> dict[str, str]:
        return {
            "human": self._template.render_question(exemplar.inputs),
            "ai": self._template.render_solution(exemplar),
            "answer": self._template.answer_format.format_answer(exemplar.answer),
            "rationale": exemplar.rationale or "",
            **exemplar.inputs,
        }
