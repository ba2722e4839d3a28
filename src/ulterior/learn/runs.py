"""Long work in an environment, batch by batch, which a checkpoint lets go on exactly."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, Self, TypeVar

from ulterior.core import progress
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, check_writable
from ulterior.core.threads import one_blas_thread
from ulterior.learn.simulator import Environment, Recipe, Simulator, simulating

_SECONDS_BETWEEN_CHECKPOINTS = 10.0


class Run(Protocol):
    """The whole state of some work, which each batch replaces."""

    @property
    def steps(self) -> int: ...

    @property
    def finished(self) -> bool: ...

    def updated(self, simulator: Simulator) -> Self: ...

    def progress(self) -> tuple[str, str, float]: ...

    def save(self, path: FilePath) -> None: ...


State = TypeVar("State", bound=Run)


def run_until_finished(state: State, simulator: Simulator, checkpoint: FilePath | None) -> State:
    """Return the finished state. It is saved every few seconds, at the end, and on Ctrl-C."""
    if checkpoint is not None:
        check_writable(checkpoint)
    due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
    try:
        while not state.finished:
            state = state.updated(simulator)
            progress.report(*state.progress())
            if checkpoint is not None and time.monotonic() >= due:
                state.save(checkpoint)
                due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
    finally:
        if checkpoint is not None and state.steps:
            state.save(checkpoint)
    return state


@contextmanager
def reopened(
    recipe: Recipe | None, env: Environment | None, ray: RayAddress
) -> Iterator[Simulator]:
    """Open the environment in which some work began: `env`, or else by its `recipe`."""
    if env is None and recipe is None:
        raise InputError("The environment was not given by an id; give it again.")
    with simulating(recipe if env is None else env, ray) as simulator, one_blas_thread():
        if recipe and simulator.recipe:
            recipe.require_same(simulator.recipe)
        yield simulator
