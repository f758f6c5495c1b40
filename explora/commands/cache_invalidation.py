"""The `forget` command: invalidation of the cached responses that one run received."""

from collections.abc import Collection
from typing import TypedDict

from explora._util.clock import get_utc_now
from explora._util.files import restrict_permissions
from explora.config import Config
from explora.core.errors import InputError
from explora.registry.state import SearchCheckpoint
from explora.registry.versions import PromptRegistry
from explora.store.journal import recover_abandoned_journals
from explora.store.parquet import Store
from explora.store.views import check_store_format, run_query
from explora.store.workspace import lock_workspace

_VALID_RESPONSE_KEYS_QUERY = """
SELECT DISTINCT key FROM calls ANTI JOIN set_aside USING (key, run_id)
WHERE run_id = ? AND text IS NOT NULL
"""
_DEPENDENT_RUNS_QUERY = """
SELECT name, list(DISTINCT run_id)
FROM (SELECT run_id, unnest(generations) AS key FROM losses)
SEMI JOIN (FROM calls WHERE run_id = ?) USING (key)
JOIN runs USING (run_id) GROUP BY name
"""


class InvalidationResult(TypedDict):
    """The outcome of `invalidate_run_responses`."""

    run_id: str
    replies: int
    """The number of invalidated responses."""
    configs: list[str]
    """The names of the configs whose next run restarts from the remaining responses."""


def invalidate_run_responses(config: Config, run_id: str) -> InvalidationResult:
    """Invalidate the responses of run `run_id`, and reset the search of each config that used them.

    Raises:
        InputError: The store has no run `run_id`.
    """
    workspace = config.workspace_directory
    store = Store(workspace)
    check_store_format(workspace)
    with lock_workspace(workspace, exclusive=True):
        store.initialize_storage()
        recover_abandoned_journals(store)
        # The Prefect UI shows a run as its config's name followed by its id.
        run_id = run_id.removeprefix(f"{config.name}-").partition("/")[0]
        if not run_query(workspace, "FROM runs WHERE run_id = ?", [run_id])[1]:
            raise InputError(f'no run {run_id!r} in the store; explora sql "FROM runs" lists them')
        # The run itself always counts: its losses may depend on a judge's responses, which the
        # `losses` table does not list.
        _, dependent_runs = run_query(workspace, _DEPENDENT_RUNS_QUERY, [run_id])
        run_ids_by_config = {config.name: [run_id]} | dict(dependent_runs)
        # States are reset first, so that after a crash none depends on an invalidated response.
        for config_name, run_ids in run_ids_by_config.items():
            _reset_search_state(PromptRegistry(workspace / config_name), run_ids)
        keys = [key for (key,) in run_query(workspace, _VALID_RESPONSE_KEYS_QUERY, [run_id])[1]]
        columns = {"run_id": run_id, "reason": "explora forget", "set_aside_at": get_utc_now()}
        store.append_rows("set_aside", [columns | {"key": key} for key in keys])
        restrict_permissions(workspace, config.prompt_directory)
    return {"run_id": run_id, "replies": len(keys), "configs": sorted(run_ids_by_config)}


def _reset_search_state(registry: PromptRegistry, affected_run_ids: Collection[str]) -> None:
    with registry.lock_state() as state:
        if not state.version:
            return
        selection = registry.load_version(state.version).document["selection"]
        score_is_stale = state.score_is_stale or selection["run_id"] in affected_run_ids
        registry.commit_state(
            state.with_updates(
                fingerprint="", checkpoint=SearchCheckpoint(), score_is_stale=score_is_stale
            )
        )
