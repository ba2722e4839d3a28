"""Limits on memory and cores are the container's or the job's. Control groups are mock files."""

import os
import subprocess
import sys

import duckdb
import numpy as np
import psutil
import pytest

from ulterior.core import resources as limits
from ulterior.core.errors import TooLargeError
from ulterior.core.resources import free_memory, require_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

MB = 10**6


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that gives a machine of 64 cores these groups, mounts and files."""
    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name in [*limits._GRANTED_CORES, "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"]:
        monkeypatch.delenv(name, raising=False)

    def arrange(groups, mounts, files):
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"] + [
            f"30 22 0:26 {root} {tmp_path / folder} rw,nosuid shared:4 - {kind} cgroup {options}"
            for root, folder, kind, options in mounts
        ]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return arrange


def test_a_container_counts_its_other_processes_but_not_its_cached_files(machine):
    files = {
        "fs/memory.max": 500 * MB,
        "fs/memory.current": 450 * MB,
        "fs/memory.stat": f"anon {300 * MB}\nactive_file {50 * MB}\ninactive_file {100 * MB}",
        "fs/cpu.max": "250000 100000",
    }
    machine("0::/", [("/", "fs", "cgroup2", "rw")], files)
    assert (free_memory(), limits.allowed_cores()) == (200 * MB, 3)
    with pytest.raises(TooLargeError, match=r"0\.3 GB of memory, and 0\.2 GB is free"):
        require_memory(300 * MB, "This", "")


def test_a_step_is_bound_by_the_job_above_it(machine):
    job = {"memory.max": 300 * MB, "memory.current": 100 * MB, "cpu.max": "50000 100000"}
    step = {"memory.max": "max", "memory.current": 10 * MB, "cpu.max": "max 100000"}
    files = {f"fs/job/{name}": text for name, text in job.items()}
    files |= {f"fs/job/step/{name}": text for name, text in step.items()}
    machine("0::/job/step", [("/", "fs", "cgroup2", "rw")], files)
    assert (free_memory(), limits.allowed_cores()) == (200 * MB, 1)


@pytest.mark.parametrize(("root", "within"), [("/docker/a1", ""), ("/", "docker/a1/")])
def test_version_1_from_inside_a_container_and_from_its_host(machine, root, within):
    files = {
        f"memory/{within}memory.limit_in_bytes": 400 * MB,
        f"memory/{within}memory.usage_in_bytes": 300 * MB,
        f"memory/{within}memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MB}",
        f"cpu/{within}cpu.cfs_quota_us": 400_000,
        f"cpu/{within}cpu.cfs_period_us": 100_000,
    }
    mounts = [(root, "memory", "cgroup", "rw,memory"), (root, "cpu", "cgroup", "rw,cpu,cpuacct")]
    machine("5:memory:/docker/a1\n3:cpu,cpuacct:/docker/a1\n0::/", mounts, files)
    assert (free_memory(), limits.allowed_cores()) == (200 * MB, 4)


def test_with_no_limit_the_machine_is_the_limit(machine):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
    machine("3:cpu:/", [("/", "cpu", "cgroup", "rw,cpu")], files)
    assert limits.allowed_cores() == 64
    assert free_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.5)


@pytest.mark.parametrize(("name", "times"), [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", 8)])
def test_a_batch_job_keeps_to_what_it_was_granted(machine, monkeypatch, name, times):
    held = psutil.Process().memory_info().rss // 2**20
    monkeypatch.setenv(name, str((held + 200) // times))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert limits.allowed_cores() == 4
    assert free_memory() == pytest.approx(200 * 2**20, rel=0.1)


def test_a_command_gives_its_blas_the_jobs_cores():
    script = (
        "from ulterior.cli.app import main; main(['--version'])\n"
        "import numpy; from threadpoolctl import *; from ulterior.core.threads import *\n"
        "print({thread_count(), *(pool['num_threads'] for pool in threadpool_info())})"
    )
    plain = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], env=plain | {"NSLOTS": "1"})
    assert printed.split()[-1] == b"{1}"


@pytest.mark.parametrize("threads", [1, 3])
def test_a_database_starts_no_more_threads_than_the_job_has(threads):
    script = (
        "import psutil; from ulterior.core.database import connect\n"
        "count = psutil.Process().num_threads; before = count(); database = connect()\n"
        "print(1 + count() - before)"
    )
    limited = os.environ | {"ULTERIOR_THREADS": str(threads)}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=limited)) == threads


@pytest.mark.parametrize("megabytes", [50, 200])
def test_running_out_while_reading_gives_one_line(megabytes, tmp_path):
    script = f"""
import duckdb, psutil, resource, ulterior as ul
from ulterior.cli.app import main
rows = "SELECT range % 2 arm, 0.0 reward, 0.5 propensity FROM range(20_000_000)"
duckdb.sql(rows).write_parquet("log.parquet"); ul.io.read_bandit_log, ul.bandits.learn_policy
cap = psutil.Process().memory_info().vms + {megabytes * MB}
resource.setrlimit(resource.RLIMIT_AS, (cap, cap)); main(["bandit", "learn", "log.parquet"])
"""
    alone = os.environ | {"ULTERIOR_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=alone, capture_output=True
    )
    (line,) = done.stderr.splitlines()
    # With no room even to raise an exception, the C library says so itself.
    assert line.startswith((b"ulterior: Out of memory.", b"cannot allocate memory"))
    assert done.returncode > 0


def allocate_in_numpy():
    np.empty(2**60, np.uint8)


def allocate_in_duckdb():
    small = duckdb.connect(config={"memory_limit": "1MB", "temp_directory": ""})
    small.sql("SELECT list(range) FROM range(10_000_000)").fetchall()


def load_a_library():
    try:
        raise OSError("libllvmlite.so: failed to map segment from shared object")
    except OSError:
        raise OSError("Could not find/load shared object file") from None


@pytest.mark.parametrize("work", [allocate_in_numpy, allocate_in_duckdb, load_a_library])
def test_each_librarys_way_of_running_out_gives_the_same_line(work, cli, monkeypatch):
    monkeypatch.setattr("ulterior.cli.app.app", lambda _: work())
    (line,) = (ended := cli()).err.splitlines()
    assert (ended.code, line.startswith("ulterior: Out of memory.")) == (1, True)
