"""Scoring of continuations in the application's process, for retrieval by likelihood."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

from explora.core.errors import FULL_INSTALL_HINT, RunError, require_install
from explora.core.request import Completion, Request, RequestFailure
from explora.engines.base import Engine


class TextScorer:
    """A `ContinuationScorer` that imports PyTorch and loads its model on the first call."""

    def __init__(self, name: str, revision: str | None, dtype: str | None) -> None:
        self._model_settings = {"name": name, "revision": revision, "dtype": dtype}

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        """Return one completion per request, in order, or raise `RunError` if any fails."""
        completions: dict[int, Completion] = {}
        for index, result in chain.from_iterable(self._engine.generate(requests)):
            if isinstance(result, RequestFailure):
                model_name = self._model_settings["name"]
                raise RunError(f"{model_name} could not score the query: {result.reason}")
            completions[index] = result
        return [completions[index] for index in range(len(requests))]

    @cached_property
    def _engine(self) -> Engine:
        with require_install(FULL_INSTALL_HINT, "a prompt that retrieves by likelihood"):
            from explora.config import ModelConfig
            from explora.engines.spec import resolve_local_spec
            from explora.engines.transformers import TransformersEngine

        model_config = ModelConfig.model_validate(self._model_settings)
        return TransformersEngine(resolve_local_spec(model_config, Path()))
