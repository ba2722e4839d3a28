import gc
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Seeded and quick. No deadline: a first call may compile.
settings.register_profile(
    "ulterior",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("ulterior")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all the imported libraries and collected tests.


@pytest.fixture(scope="session")
def real_data():
    """The folder of public decision logs, which are not shipped with the project."""
    if not os.environ.get("ULTERIOR_DATA"):
        pytest.skip("ULTERIOR_DATA does not name the folder of real data")
    return Path(os.environ["ULTERIOR_DATA"])


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder that `ulterior demo` writes."""
    from ulterior.cli.demo import demo

    demo(folder=(folder := tmp_path_factory.mktemp("demo")))
    return folder


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))


@pytest.fixture
def cli(capsys):
    """Runs the `ulterior` command in this process."""
    from ulterior.cli.app import main

    def run(*arguments):
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(params=["whole", "in segments"])
def segments(request, monkeypatch):
    """Sweep a horizon whole, and then a step or two at a time, from checkpoints."""
    if request.param != "whole":
        monkeypatch.setattr("ulterior.plan.soft.finite.SEGMENT_BYTES", 1600)
        monkeypatch.setattr("ulterior.plan.soft.finite._MOST_BYTES_WHOLE", 0)


@pytest.fixture
def eager_to_log():
    """Return the command, made to log its progress soon, so that a test can tell it is at work."""
    script = "from ulterior.cli import app, terminal; terminal._SECONDS_BETWEEN_LOG_LINES = 1.5"
    return [sys.executable, "-c", f"{script}; app.main()"]
