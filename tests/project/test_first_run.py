"""What makes a first run and an exit quick never changes an answer, hangs or loses a file."""

import os
import subprocess
import sys

import psutil
import pytest

from ulterior.core.cluster.processes import Processes, aside


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setenv("ULTERIOR_THREADS", "2")


def test_a_job_aside_runs_in_a_process_that_then_ends():
    with aside(os.getpid) as answer:
        assert (worker := answer()) != os.getpid()
    assert not psutil.pid_exists(worker)


def test_a_job_that_is_lost_aside_is_done_here():
    here = os.getpid()
    with aside(lambda: here if os.getpid() == here else os._exit(1)) as answer:
        assert answer() == here


def test_a_program_that_embeds_python_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/usr/bin/qgis")
    assert Processes().failed
    with aside(os.getpid) as answer:
        assert answer() == os.getpid()


def test_a_file_that_an_environment_leaves_open_is_written_at_exit(tmp_path):
    (tmp_path / "logging_env.py").write_text(
        "import gymnasium as gym\n"
        "class Env(gym.Env):\n"
        "    log = open('log', 'w')\n"
        "    log.write('kept')\n"
    )
    command = [sys.executable, "-m", "ulterior", "train", "logging_env:None-v0", "--out", "policy"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert (tmp_path / "log").read_text() == "kept"
