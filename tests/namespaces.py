"""Network isolation for tests whose servers and clients must reach only each other."""

import os
import subprocess
import sys
from functools import wraps

import pytest

from conftest import REPOSITORY_ROOT

# With a PID namespace, all processes are killed when the first one exits.
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def run_in_network_namespace(test):
    """Decorate `test` to run in a new network namespace. Its models must already be cached."""

    @wraps(test)
    def run_isolated(**fixtures):
        if os.environ.get("TEST_NAMESPACE"):
            return test(**fixtures)
        probe_command = " ".join([*UNSHARE_COMMAND, "ip link set lo up"])
        if subprocess.run(["sh", "-c", probe_command]).returncode:
            pytest.skip("needs unshare, ip, and permission to create namespaces")
        node_id = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        options = ["--quiet", "--tb=short", "-rP", "-m", ""]
        command = [sys.executable, "-m", "pytest", *options, node_id]
        process = subprocess.run(
            [*UNSHARE_COMMAND, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "-", *command],
            cwd=REPOSITORY_ROOT,
            env=os.environ | {"TEST_NAMESPACE": "1", "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        print(process.stdout, process.stderr)
        assert (process.returncode, "1 passed" in process.stdout) == (0, True)
        return None

    return run_isolated
