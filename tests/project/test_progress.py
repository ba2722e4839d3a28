"""What a command shows while it works, on a terminal and in a log, and when it is told to end."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from ulterior.cli import terminal
from ulterior.core.progress import report


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_a_log_has_no_progress_until_a_silent_minute_and_then_says_when(clock, capsys):
    with terminal.showing_progress():
        for clock.seconds in range(200):
            report("Simulating", f"{clock.seconds} steps")
            if clock.seconds == 50:
                terminal.print_text("A result.")
    assert capsys.readouterr().err.splitlines() == [
        "Still working after 1 min: Simulating  110 steps",
        "Still working after 2 min: Simulating  170 steps",
    ]


def test_a_terminal_shows_progress_soon_and_erases_it(clock, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with terminal.showing_progress():
        report("Too quick to show")
        clock.seconds = 2
        report("Reading [bold]a.csv", fraction=0.5)
    shown = capsys.readouterr().err
    assert ("Too quick" in shown, "Reading [bold]a.csv 50%" in shown) == (False, True)
    assert shown.endswith("\x1b[2K")


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGTERM to handle.")
def test_sigterm_ends_a_command_and_its_workers_with_one_line(tmp_path):
    command = [sys.executable, "-m", "ulterior", "demo", "--folder", tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"ULTERIOR_THREADS": "2"}, **pipes) as process:
        process.stdout.readline()
        assert psutil.Process(process.pid).children()
        process.terminate()
        said = process.communicate(timeout=120)[1]  # The pipes close with the last of its children.
    assert (said, process.returncode) == ("ulterior: Interrupted.\n", 128 + signal.SIGTERM)
