"""The immutable value that is proposed, evaluated, gated, stored, published and served."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from explora._util.hashing import compute_digest
from explora.core.example import Example, Exemplars, Inputs
from explora.prompt.strategies import InferenceStrategy, SingleCall, get_first_request_template
from explora.prompt.template import PromptTemplate
from explora.retrieval.selectors import CascadeSelector, ExemplarSelector, StaticSelector


@dataclass(frozen=True, eq=False)
class PromptSpec:
    """A template, exemplar selectors and an inference strategy. Equality compares `id`."""

    template: PromptTemplate
    selectors: tuple[ExemplarSelector, ...]
    """A query is shown the exemplars of each selector, in this order."""
    strategy: InferenceStrategy = field(default_factory=SingleCall)

    @classmethod
    def from_exemplars(
        cls,
        template: PromptTemplate,
        exemplars: Exemplars,
        strategy: InferenceStrategy | None = None,
    ) -> PromptSpec:
        """Return a static prompt. `strategy` defaults to a single call."""
        return cls(template, (StaticSelector(exemplars),), strategy or SingleCall())

    @cached_property
    def id(self) -> str:
        """The content hash of the effective template, the selectors and the strategy."""
        selector_ids = [selector.id for selector in self.selectors]
        return compute_digest(self.effective_template.id, selector_ids, self.strategy.to_dict())

    @cached_property
    def selection_id(self) -> str:
        """The hash of what an optimizer chose.

        It ignores the template fields of the config, and the rows in an exemplar index.
        """
        component_ids = [selector.rule_id for selector in self.selectors]
        if optimized_fields := self.template.optimized_fields:
            component_ids.append(compute_digest(optimized_fields))
        if len(component_ids) == 1 and self.strategy == SingleCall():
            return component_ids[0]
        return compute_digest(*component_ids, self.strategy.to_dict())

    @property
    def effective_template(self) -> PromptTemplate:
        """The template of the first request. A strategy may add reasoning to `template`."""
        return get_first_request_template(self.strategy, self.template)

    @cached_property
    def exemplars(self) -> Exemplars:
        """Every exemplar that any query may be shown."""
        return tuple(chain.from_iterable(selector.exemplars for selector in self.selectors))

    @property
    def static_exemplars(self) -> Exemplars:
        """The exemplars that every query is shown."""
        return tuple(chain.from_iterable(selector.static_exemplars for selector in self.selectors))

    @property
    def is_static(self) -> bool:
        """Whether every query is shown the same exemplars."""
        return all(isinstance(selector, StaticSelector) for selector in self.selectors)

    @property
    def has_index(self) -> bool:
        """Whether any selector has an exemplar index."""
        return any(selector.get_index() is not None for selector in self.selectors)

    @property
    def kind(self) -> str:
        """The kinds of the selectors, joined by `+`."""
        return "+".join(selector.kind for selector in self.selectors)

    @property
    def shots(self) -> int:
        """The number of exemplars per query."""
        return sum(selector.shots for selector in self.selectors)

    def predict_confident(
        self, queries: Sequence[Inputs], query_examples: Sequence[Example] = ()
    ) -> list[str | None]:
        """Return the cascade's answer to each query, or None where the model must be called.

        An answer has the same form as one that is parsed from a completion.
        """
        if self.is_static:  # a fast path, since `isinstance` on a protocol is slow
            return [None] * len(queries)
        answer_format = self.template.answer_format
        for selector in self.selectors:
            if not isinstance(selector, CascadeSelector):
                continue
            labels = selector.predict_confident(queries, query_examples)
            if any(labels):
                return [
                    label and answer_format.parse_answer(answer_format.format_answer(label), True)
                    for label in labels
                ]
        return [None] * len(queries)

    def select_exemplars(
        self, queries: Sequence[Inputs], query_examples: Sequence[Example] = ()
    ) -> list[Exemplars]:
        """Return the exemplars that each of `queries` is shown.

        `query_examples` are the labeled rows that the queries come from, if any. No row is
        retrieved for its own query.
        """
        if self.is_static:
            return [self.exemplars] * len(queries)
        excluded = set(self.static_exemplars)
        selections = [
            selector.select_exemplars(queries, excluded, query_examples)
            for selector in self.selectors
        ]
        return [tuple(chain.from_iterable(parts)) for parts in zip(*selections, strict=True)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PromptSpec) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)


EvaluationItem = tuple[PromptSpec, Example]
"""A prompt, and the example to evaluate it on."""


def remove_exemplars(prompt: PromptSpec, removed: Collection[Example]) -> PromptSpec:
    """Return `prompt` without the `removed` exemplars. A selector left empty becomes static."""
    reduced_selectors = (selector.remove_exemplars(set(removed)) for selector in prompt.selectors)
    selectors = tuple(
        selector if selector.exemplars else StaticSelector(()) for selector in reduced_selectors
    )
    return replace(prompt, selectors=selectors)
