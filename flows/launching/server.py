"""Prefect servers that share no database and no setting with the user's own Prefect installation.

`explora serve` starts one on a fixed port. Any other command starts an embedded one if no server is
configured. Prefect is imported only inside functions, so that `disable_telemetry` can run first.
"""

import atexit
import os
import secrets
import socket
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

from filelock import FileLock
from packaging.version import Version

from explora._util.clock import get_utc_now
from explora.core.supervisor import SupervisedService, is_listening

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

EVENT_FLUSH_TIMEOUT_SECONDS = 30
EVENT_POLL_INTERVAL_SECONDS = 0.05
TELEMETRY_OPT_OUT_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}


@dataclass
class _EmbeddedServer:
    service: SupervisedService
    api_url: str
    password: str
    started_at: datetime
    last_event_id: UUID | None = None

    def apply_client_settings(self) -> AbstractContextManager[object]:
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

        return temporary_settings(
            {PREFECT_API_URL: self.api_url, PREFECT_API_AUTH_STRING: self.password}
        )


_embedded_servers: list[_EmbeddedServer] = []


def disable_telemetry() -> None:
    """Opt out of telemetry, and enable flow heartbeats, in this process's environment.

    Call this before importing Prefect, which reads its settings once.
    """
    os.environ.update(TELEMETRY_OPT_OUT_VARIABLES)
    os.environ.setdefault("PREFECT_FLOWS_HEARTBEAT_FREQUENCY", "30")


@contextmanager
def use_embedded_server(during_startup: Callable[[], None]) -> Iterator[None]:
    """Direct Prefect's clients to this process's embedded server for the duration of the block.

    The first call starts the server and meanwhile calls `during_startup`. The server stops when
    the process exits.
    """
    from prefect.events import emit_event

    if not _embedded_servers:
        _embedded_servers.append(_start_embedded_server(during_startup))
    server = _embedded_servers[0]
    with server.apply_client_settings():
        try:
            yield
        finally:
            event = emit_event("explora.command.ended", {"prefect.resource.id": "explora.command"})
            server.last_event_id = event.id if event else None


@contextmanager
def start_isolated_server(
    service: SupervisedService,
    command: Sequence[str],
    port: int,
    settings: Mapping[str, str],
    socket_descriptors: Sequence[int] = (),
) -> Iterator[None]:
    """Start `command` as `service`, with `settings` in place of all inherited Prefect variables.

    The block runs during startup, and exits once the server listens on `port`. If the block raises
    an exception, the server is stopped.
    """
    server_directory = get_server_directory()
    server_directory.parent.mkdir(0o700, parents=True, exist_ok=True)
    environment = {**TELEMETRY_OPT_OUT_VARIABLES, **settings, "PREFECT_HOME": str(server_directory)}
    unset_options = [
        argument
        for name in os.environ
        if name.upper().startswith("PREFECT_") and name not in environment
        for argument in ("-u", name)
    ]
    # Two servers must not migrate one database concurrently.
    with FileLock(server_directory.parent / "start.lock"):
        copy_previous_database(server_directory)
        service.start(["env", *unset_options, *command], environment, socket_descriptors)
        try:
            yield
        except BaseException:
            service.wait_until(lambda: is_listening(port))  # A migration must not be interrupted.
            service.stop()
            raise
        service.wait_until(lambda: is_listening(port))


def get_server_directory() -> Path:
    """Return the `PREFECT_HOME` of explora's servers for the installed version of Prefect.

    Each version has its own, since Prefect cannot open a database that a later version migrated.
    """
    from prefect.settings import get_current_settings

    return get_current_settings().home.resolve() / "explora" / version("prefect")


def copy_previous_database(server_directory: Path) -> None:
    """Copy the latest earlier Prefect version's database, unless `server_directory` has one."""
    server_directory.mkdir(exist_ok=True)
    paths_by_version = {
        Version(path.parent.name): path
        for path in server_directory.parent.glob("[0-9]*/prefect.db")
    }
    current_version = Version(server_directory.name)
    source_version = max(
        (candidate for candidate in paths_by_version if candidate <= current_version), default=None
    )
    if source_version and paths_by_version[source_version].parent != server_directory:
        temporary_path = server_directory / f"{secrets.token_hex(4)}.partial"
        with closing(sqlite3.connect(paths_by_version[source_version])) as connection:
            connection.execute("VACUUM INTO ?", [str(temporary_path)])
        temporary_path.replace(server_directory / "prefect.db")


def query_latest_event(
    client: SyncPrefectClient, since: datetime, **filters: object
) -> dict[str, Any] | None:
    """Return the latest stored event after `since` that matches Prefect's `filters`, or None."""
    event_filter = {"occurred": {"since": since.isoformat()}, "order": "DESC", **filters}
    response = client.request("POST", "/events/filter", json={"filter": event_filter, "limit": 1})
    return next(iter(response.json()["events"]), None)


def create_app() -> Any:
    """Create the embedded server's ASGI application. Uvicorn calls this in the child process."""
    from prefect.server.api import server

    return server.create_app(ephemeral=True, final=True)


def _start_embedded_server(during_startup: Callable[[], None]) -> _EmbeddedServer:
    """Replace Prefect's temporary server, which has no password and outlives a killed run."""
    password = f"explora:{secrets.token_hex(16)}"
    command = [sys.executable, "-m", "uvicorn", "--factory", f"{__name__}:{create_app.__name__}"]
    settings = {
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.1",
        # Only `explora serve` runs the automations in the database.
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    }
    service = SupervisedService("The embedded Prefect server")
    # The port is bound before startup, or another process could bind it and receive the password.
    with socket.socket() as server_socket:
        # Uvicorn does not set this option on a socket that it inherits through --fd.
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server_socket.bind(("127.0.0.1", 0))
        port, descriptor = server_socket.getsockname()[1], server_socket.fileno()
        command += ["--fd", str(descriptor), "--log-level", "error"]
        with start_isolated_server(service, command, port, settings, [descriptor]):
            during_startup()
    return _EmbeddedServer(service, f"http://127.0.0.1:{port}/api", password, get_utc_now())


@atexit.register  # The handler runs after Prefect's threads have sent their last events.
def _stop_embedded_servers() -> None:
    for server in _embedded_servers:
        # Lost events do not affect the run's result.
        with suppress(Exception), server.apply_client_settings():
            _wait_for_event_flush(server)
        server.service.stop()


def _wait_for_event_flush(server: _EmbeddedServer) -> None:
    """Wait until the server has persisted its in-memory queues of events and of task runs."""
    from prefect.client.orchestration import get_client

    if not server.last_event_id:
        return
    deadline = time.monotonic() + EVENT_FLUSH_TIMEOUT_SECONDS

    def wait_until(condition: Callable[[], object]) -> None:
        while not condition() and time.monotonic() < deadline:
            time.sleep(EVENT_POLL_INTERVAL_SECONDS)

    with get_client(sync_client=True) as client:
        id_filter = {"id": [str(server.last_event_id)]}
        wait_until(lambda: query_latest_event(client, server.started_at, id=id_filter))
        task_filter = {"prefix": ["prefect.task-run."]}
        if task_event := query_latest_event(client, server.started_at, event=task_filter):
            wait_until(lambda: _is_task_event_applied(client, task_event))


def _is_task_event_applied(client: SyncPrefectClient, event: Mapping[str, Any]) -> bool:
    from prefect.exceptions import ObjectNotFound

    task_run_id = UUID(event["resource"]["prefect.resource.id"].rpartition(".")[2])
    try:
        state = client.read_task_run(task_run_id).state
    except ObjectNotFound:
        return False
    return bool(state and state.timestamp >= datetime.fromisoformat(event["occurred"]))
