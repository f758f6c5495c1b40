"""Restoring an earlier version of the published prompt."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from explora.config import Config
from explora.core.errors import InputError
from explora.core.example import Example
from explora.dataset.redaction import find_unredacted_exemplars
from explora.dataset.splits import SplitConstraints
from explora.experiment.previous_state import find_missing_exemplars, restore_task_config
from explora.promotion.exemplar_removal import build_untested_selection, serialize_without_exemplars
from explora.promotion.publishing import redact_version_columns
from explora.prompt.prompt import PromptSpec, remove_exemplars
from explora.prompt.published import PublishedPrompt
from explora.prompt.serialization import is_same_inference_config
from explora.registry.state import RegistryState
from explora.registry.versions import PromptRegistry, set_current_version
from explora.store.workspace import TombstoneFile, lock_workspace


class RollbackResult(NamedTuple):
    """The outcome of `roll_back_version`."""

    replaced: PublishedPrompt | None
    """None if the files of the replaced version are damaged."""
    target: PublishedPrompt
    restored: PublishedPrompt
    """`target` itself, or a new version without the rows that it may no longer show."""
    removed_exemplars: list[Example]


@dataclass(frozen=True)
class _RollbackTarget:
    published: PublishedPrompt
    missing_exemplars: list[Example]

    @cached_property
    def remaining_prompt(self) -> PromptSpec:
        return remove_exemplars(self.published.spec, self.missing_exemplars)

    @property
    def has_lost_rows(self) -> bool:
        return bool(self.missing_exemplars) or "shortened" in self.published.document["selection"]


def roll_back_version(config: Config, target_version: int | None = None) -> RollbackResult:
    """Restore `target_version`, and exclude the current prompt from later promotions.

    The default target is the latest earlier version that was not rolled back; `InputError` is
    raised if there is none. A target that shows deleted, corrected or banned rows is published
    without them as a new version. Its own file is unchanged, since the rows may return.
    """
    registry = PromptRegistry(config.prompt_directory)
    if not config.prompt_directory.exists():
        registry.load_current_version()  # Raises, before locking would create the directory.
    with lock_workspace(config.workspace_directory), registry.lock_state() as state:
        if state.version:
            replaced = registry.find_version(state.version)
        else:
            replaced = registry.load_current_version()  # Raises, since nothing is published.
        target = _resolve_target(config, registry, state, replaced, target_version)
        published = redact_version_columns(registry, target.published, config, {})
        state = set_current_version(
            state, published.version, "rolled back", f"from version {state.version}"
        )
        if target.has_lost_rows:
            state = _add_reduced_version(registry, state, published, target.missing_exemplars)
        restored = registry.load_version(state.version or published.version)
        rolled_back_ids = set(state.rolled_back_selection_ids)
        if replaced:
            rolled_back_ids.add(replaced.document["id"])
        rolled_back_ids -= {published.document["id"], restored.document["id"]}
        registry.commit_state(
            state.with_updates(rolled_back_selection_ids=sorted(rolled_back_ids), fingerprint="")
        )
    return RollbackResult(replaced, published, restored, target.missing_exemplars)


def _add_reduced_version(
    registry: PromptRegistry,
    state: RegistryState,
    published: PublishedPrompt,
    missing_exemplars: list[Example],
) -> RegistryState:
    if not missing_exemplars and published.document["selection"]["test"] is None:
        return state  # It claims no accuracy that was measured with the removed rows.
    payload = serialize_without_exemplars(published, missing_exemplars, published.spec.template)
    reason = f"version {published.version} without its deleted, corrected, banned or erased rows"
    selection = build_untested_selection(published)
    return registry.add_version(state, payload, selection, "updated", reason)


def _resolve_target(
    config: Config,
    registry: PromptRegistry,
    state: RegistryState,
    current: PublishedPrompt | None,
    target_version: int | None,
) -> _RollbackTarget:
    if target_version is not None:
        if target_version not in state.inactive_versions:
            raise InputError(
                f"cannot roll back to version {target_version}; "
                f"the others are {sorted(state.inactive_versions)}"
            )
        return _load_target(config, state, registry.load_version(target_version))
    for version in sorted(state.inactive_versions - state.rolled_back_versions, reverse=True):
        if version >= (state.version or 0):
            continue
        published = registry.load_version(version)
        if published.document["id"] in state.rolled_back_selection_ids:
            continue
        target = _load_target(config, state, published)
        if not (target.has_lost_rows and _is_current_or_rolled_back(target, state, current)):
            return target
    raise InputError(f"there is no earlier prompt to roll back to from version {state.version}")


def _is_current_or_rolled_back(
    target: _RollbackTarget, state: RegistryState, current: PublishedPrompt | None
) -> bool:
    prompt = target.remaining_prompt
    return prompt.selection_id in state.rolled_back_selection_ids or (
        current is not None
        and prompt == current.spec
        and is_same_inference_config(current.document, target.published.document)
    )


def _load_target(
    config: Config, state: RegistryState, published: PublishedPrompt
) -> _RollbackTarget:
    erased_rows = TombstoneFile(config.workspace_directory).read_erased_rows()
    constraints = SplitConstraints(references=state.references, erased_rows=erased_rows)
    exemplars = published.spec.exemplars
    try:
        missing_exemplars = find_missing_exemplars(
            restore_task_config(config, published), published, constraints, state
        )
    except InputError as error:
        # A rollback may be needed because the data is unreadable, so use the last run's rows.
        missing_exemplars = [row for row in exemplars if state.examples.get(row.key) != row.id]
        if exemplars and len(missing_exemplars) == len(exemplars):
            raise InputError(
                f"cannot roll back to version {published.version}: the last run used none of its "
                f"rows, and the data cannot be checked for them: {error}"
            ) from None
    missing_exemplars += find_unredacted_exemplars(config, published.spec)
    return _RollbackTarget(published, list(dict.fromkeys(missing_exemplars)))
