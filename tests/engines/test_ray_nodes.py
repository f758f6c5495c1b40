"""Tests of Ray node failures, in isolated network namespaces."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

from explora.engines.ray_cluster import start_private_ray

from conftest import REPOSITORY_ROOT, build_cli_command
from namespaces import run_in_network_namespace

HEAD_IP, WORKER_IP = "192.0.2.1", "192.0.2.2"  # reserved for documentation (RFC 5737)

NODE_SCRIPT = """
import ctypes, os, signal
if {namespace!r}:
    assert ctypes.CDLL(None).setns(os.open({namespace!r}, os.O_RDONLY), 0) == 0
from ray._private.node import Node
from ray._private.parameter import RayParams
node_options = dict(
    object_store_memory=100_000_000, include_dashboard=False, min_worker_port=0,
    max_worker_port=0, dashboard_agent_listen_port=0, node_manager_port=0,
)
node = Node(RayParams(**node_options, **{options!r}), head={is_head})
raylet = node.all_processes["raylet"][0].process
print("READY", raylet.pid, flush=True)
print("ENDED", raylet.wait(), flush=True)
signal.pause()
"""


@pytest.fixture
def start_node():
    """A factory of Ray nodes that, like the private cluster, make no external connections."""

    def start_ray_node(address, head_address=None, namespace=None, cpu_count=1):
        options = {"node_ip_address": address, "num_cpus": cpu_count}
        options |= (
            {"gcs_address": f"{head_address}:6379"} if head_address else {"gcs_server_port": 6379}
        )
        node = start_private_ray(
            NODE_SCRIPT.format(namespace=namespace, options=options, is_head=not head_address)
        )
        exit_stack.callback(node.stop)
        node.wait_until(lambda: "READY" in node.read_log())
        return node, psutil.Process(int(node.read_log().partition("READY")[2].split()[0]))

    with ExitStack() as exit_stack:
        yield start_ray_node


def create_linked_namespace():
    """Create a network namespace with a veth link to this one, and return its path.

    It is destroyed with the test's PID namespace.
    """
    namespace_process = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
    )
    namespace_process.stdout.readline()
    nsenter = f"nsenter --net --target {namespace_process.pid}"
    for command in (
        f"ip link add veth0 type veth peer name veth1 netns {namespace_process.pid}",
        f"ip address add {HEAD_IP}/24 dev veth0",
        "ip link set veth0 up",
        f"{nsenter} ip address add {WORKER_IP}/24 dev veth1",
        f"{nsenter} ip link set veth1 up",
        f"{nsenter} ip link set lo up",
    ):
        subprocess.run(command.split(), check=True)
    return f"/proc/{namespace_process.pid}/ns/net"


def is_generating(raylet):
    with suppress(psutil.Error):
        return any("_Worker.generate" in "".join(child.cmdline()) for child in raylet.children())


@pytest.mark.long
@pytest.mark.timeout(1800)
@run_in_network_namespace
def test_select_on_two_nodes_survives_the_loss_of_one(start_node, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", HF_HOME)  # a node's home directory is private
    namespace = create_linked_namespace()
    start_node(HEAD_IP)
    worker_node, raylet = start_node(WORKER_IP, HEAD_IP, namespace)
    assert os.readlink(f"/proc/{raylet.pid}/ns/net") != os.readlink("/proc/self/ns/net")  # noqa: PTH115

    def start_select(workspace):
        overrides = [f"workspace={tmp_path / workspace}", f"ray.address={HEAD_IP}:6379"]
        overrides += ["model.replicas=2", "search.method=halving", "search.shots=2"]
        overrides += ["search.budget=40", "data.caps.test=10"]
        arguments = build_cli_command("select", REPOSITORY_ROOT / "data" / "demo.yaml", "--json")
        arguments += [f"--set={override}" for override in overrides]
        with (tmp_path / f"{workspace}.log").open("w") as log:
            return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=log)

    def wait_for_result(process, workspace):
        stdout, log = process.communicate()[0], (tmp_path / f"{workspace}.log").read_text()
        assert process.returncode == 0, log
        summary = json.loads(stdout)
        print(workspace, summary["calls"], summary["test"]["accuracy"], log)
        deterministic_fields = {
            key: summary[key] for key in ("exemplars", "test", "baselines", "leaderboard")
        }
        return deterministic_fields | {"calls": summary["calls"]}, "is being replaced" in log

    expected, was_replica_restarted = wait_for_result(start_select("baseline"), "baseline")
    assert not was_replica_restarted

    process = start_select("node_loss")
    while not is_generating(raylet):
        assert process.poll() is None, "the second node received no requests"
        time.sleep(0.05)
    subprocess.run(["ip", "link", "set", "veth0", "down"], check=True)  # no connection is reset
    worker_node.stop()
    assert wait_for_result(process, "node_loss") == (expected, True)


@pytest.mark.long
@run_in_network_namespace
def test_worker_exits_after_the_head_node_crashes(start_node, tmp_path, monkeypatch):
    """The worker's Ray node is real; the commands that join Ray and serve Prefect are stubs."""
    stub_scripts = {
        "ray": "true",
        "prefect": f'[ "$1" != worker ] || {{ touch {tmp_path}/waiting; exec sleep infinity; }}',
        "python": f'[ "$1" != -c ] || exec {sys.executable} "$@"',
    }
    for name, script in stub_scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)
    head, _ = start_node("127.0.0.1", cpu_count=0)
    node, _ = start_node("127.0.0.1", "127.0.0.1", cpu_count=0)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RAY_HEAD": "unused"}
    worker = psutil.Popen(["bash", "infra/worker.sh"], cwd=REPOSITORY_ROOT, env=environment)
    node.wait_until((tmp_path / "waiting").exists)
    time.sleep(5)
    assert worker.poll() is None
    children = worker.children()

    head.stop()
    start_node("127.0.0.1", cpu_count=0)  # as Compose restarts it
    assert worker.wait(180) == 1
    assert not any(child.is_running() for child in children)
    # `ray start --block`, which runs the other nodes, exits only if this status is an error.
    node.wait_until(lambda: "ENDED" in node.read_log())
    print(node.read_log())
    assert int(node.read_log().partition("ENDED")[2].split()[0]) not in (0, 15, -15, 143)
