"""A Ray cluster of one-core nodes that can reach nothing but loopback. The tests use it too."""

import os
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_PORT = 6390
ADDRESS = f"127.0.0.1:{_PORT}"

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def isolated(command: Sequence[Any]) -> list[str]:
    """Return `command` in a network that has only loopback. Whatever it starts ends with it."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'ip link set lo up && "$@"; exit $?'
    return [*_UNSHARE, *as_root, "sh", "-c", script, "sh", *map(str, command)]


def can_isolate() -> bool:
    try:
        return subprocess.run(isolated(["true"]), capture_output=True).returncode == 0
    except OSError:
        return False


def quiet_environment(home: Path) -> dict[str, str]:
    """Return the variables, and write the file, that keep Ray from looking beyond this machine."""
    # Without this file the head asks cloud metadata addresses, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Or it would report that statistics are off.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Use loopback, and seek no outward address.
    }


@contextmanager
def cluster(count: int) -> Iterator[list[psutil.Process]]:
    """Start nodes, each pinned to a core of its own, and yield their schedulers' processes.

    `ray start --address` would look up the outward address; Ray's own local cluster does not.
    """
    if set(psutil.net_if_addrs()) != {"lo"} or os.environ.get("RAY_USAGE_STATS_REPORT_URL") != "":
        raise RuntimeError("Start this through isolated(), with quiet_environment().")
    import ray
    from ray.cluster_utils import Cluster

    cores, nodes, local = sorted(os.sched_getaffinity(0)), [], Cluster()
    head = {"gcs_server_port": _PORT, "include_dashboard": False}
    try:
        for index in range(count):
            os.sched_setaffinity(0, [cores[index % len(cores)]])  # The node's processes inherit it.
            node = local.add_node(num_cpus=1, object_store_memory=10**9, **({} if index else head))
            nodes.append(psutil.Process(node.all_processes["raylet"][0].process.pid))
        os.sched_setaffinity(0, cores)
        yield nodes
    finally:
        ray.shutdown()
        local.shutdown()


def kill(node: psutil.Process) -> None:
    """End a node and its workers at once, as a power cut would."""
    for process in [node, *node.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
