"""Background services that terminate with their owner process, even if it receives SIGKILL.

The owner holds a pipe to a supervisor process, which is this file run as a script. When the pipe
closes, for any reason, the supervisor kills the service and all of its descendants.
"""

import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

# Ray creates Unix sockets below the service's directory, and their paths are limited to 107 bytes.
_MAX_TEMP_ROOT_LENGTH = 19
_LOG_TAIL_CHARACTERS = 600
_READINESS_POLL_SECONDS = 0.1
_SUPERVISOR_POLL_SECONDS = 0.5


class SupervisedService:
    """A service process under a supervisor.

    `directory` is its private working directory, which holds its log and is deleted when it stops.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        temp_root = None if len(tempfile.gettempdir()) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"
        self.directory = Path(tempfile.mkdtemp(prefix="explora-", dir=temp_root))

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        socket_descriptors: Sequence[int] = (),
    ) -> None:
        """Start `command` with `environment` added to ours. It inherits `socket_descriptors`."""
        with (self.directory / "log").open("wb") as log_file:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", __file__, str(self.directory), *command],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env={**os.environ, **environment},
                start_new_session=True,
                pass_fds=socket_descriptors,
            )

    def wait_until(self, is_ready: Callable[[], bool], timeout_seconds: float = 300) -> None:
        """Block until `is_ready` returns true.

        If the service exits or `timeout_seconds` elapse first, stop it and raise `RunError`.
        """
        from explora.core.errors import RunError  # the supervisor script must not import explora

        deadline = time.monotonic() + timeout_seconds
        while not is_ready():
            if self._supervisor.poll() is not None or time.monotonic() > deadline:
                log_tail = self.read_log()[-_LOG_TAIL_CHARACTERS:]
                self.stop()
                raise RunError(f"{self.name} did not start: {log_tail}")
            time.sleep(_READINESS_POLL_SECONDS)

    def read_log(self) -> str:
        """Return the service's standard output and standard error so far."""
        return (self.directory / "log").read_text(errors="replace")

    def stop(self) -> None:
        """Kill the service and its descendants, and delete `directory`."""
        if self._supervisor.stdin:
            self._supervisor.stdin.close()
        self._supervisor.wait()
        shutil.rmtree(self.directory, ignore_errors=True)


def find_free_port() -> int:
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    """Return whether loopback `port` accepts TCP connections."""
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _run_supervisor(directory: str, command: Sequence[str]) -> None:
    service = psutil.Popen(command, stdin=subprocess.DEVNULL, cwd=directory, close_fds=False)
    is_pipe_closed = False
    while not is_pipe_closed and service.poll() is None:
        # The owner never writes to the pipe, so it becomes readable only at end of file.
        is_pipe_closed = bool(select.select([sys.stdin], [], [], _SUPERVISOR_POLL_SECONDS)[0])
    for process in _find_descendants():
        with suppress(psutil.Error):
            process.kill()
    service.wait()
    if is_pipe_closed:
        shutil.rmtree(directory, ignore_errors=True)


def _find_descendants() -> set[psutil.Process]:
    descendants = set(psutil.Process().children(recursive=True))
    # Orphans have been reparented, but they are still in this session.
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == os.getpid() != process.pid:
                descendants.add(process)
    return descendants


if __name__ == "__main__":
    _run_supervisor(sys.argv[1], sys.argv[2:])
