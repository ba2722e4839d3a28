"""A Ray cluster of one-core nodes that can reach nothing but loopback. The tests use it too."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ulterior import UlteriorError
from ulterior.core.parts import machines

ADDRESS = "127.0.0.2:6390"  # Loopback too. Ray would swap 127.0.0.1 for the outward address.

_ALLOW_JOINING = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_PORTS = ("min", 0), ("max", 999)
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
        _ALLOW_JOINING: "0",  # A process that need not join then never looks for an outward address.
    }


@contextmanager
def cluster(count: int) -> Iterator[list[psutil.Process]]:
    """Start nodes, each pinned to a core of its own, and yield their processes. Run `isolated`."""
    if set(psutil.net_if_addrs()) != {"lo"} or os.environ.get("RAY_USAGE_STATS_REPORT_URL") != "":
        raise RuntimeError("Start this through isolated(), with quiet_environment().")
    import ray

    cores, nodes = sorted(os.sched_getaffinity(0)), []
    common = ["--block", "--node-ip-address=127.0.0.2", "--num-cpus=1", "--num-gpus=0"]
    common += ["--disable-usage-stats", "--object-store-memory=1000000000"]
    head = ["--head", f"--port={ADDRESS.split(':')[1]}", "--include-dashboard=false"]
    try:
        for index in range(count):
            role = [f"--address={ADDRESS}"] if index else head
            ports = [f"--{end}-worker-port={20000 + 1000 * index + at}" for end, at in _PORTS]
            pinned = ["taskset", "-c", str(cores[index % len(cores)])]
            start = [Path(sys.executable).with_name("ray"), "start", *common, *role, *ports]
            joining = os.environ | {_ALLOW_JOINING: str(int(index > 0))}
            nodes.append(psutil.Popen([*pinned, *start], env=joining, stdout=subprocess.DEVNULL))
            _wait(_listens)
        _wait(lambda: len(machines(ADDRESS)) == count)
        yield nodes
    finally:
        ray.shutdown()
        for node in nodes:
            kill(node)


def kill(node: psutil.Process) -> None:
    """End a node and its workers at once, as a power cut would."""
    try:
        family = [*node.children(recursive=True), node]
    except psutil.NoSuchProcess:
        return
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    node.wait()


def _listens() -> bool:
    host, port = ADDRESS.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _wait(ready: Any, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(UlteriorError):  # The head listens a moment before its node has joined.
            if ready():
                return
        if time.monotonic() > deadline:
            raise TimeoutError("The Ray cluster did not come up.")
        time.sleep(0.2)
