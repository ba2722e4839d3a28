"""A file that follows a long fit, so that another process can go on from where it stopped."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ulterior.core.archive.file import Saveable, load
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, check_writable
from ulterior.core.types import Floats
from ulterior.estimate.objective import Point


@dataclass(frozen=True, eq=False)
class Checkpoint(Saveable):
    """How far a fit has come.

    Attributes:
        start: The free weights at which it began.
        signature: The objective's value and gradient there, by which the problem is recognised.
        weights: The free weights that it has reached.
        trace: The objective's value at the start and after each step.
        later: How far a second stage has come, which goes on from these weights.
    """

    start: Floats
    signature: Floats
    weights: Floats
    trace: Floats
    later: "Checkpoint | None" = field(default=None, repr=False)


class CheckpointFile:
    """Reads any earlier progress from `path`, and keeps it up to date."""

    def __init__(self, path: FilePath) -> None:
        check_writable(path)
        self._path = path
        self._latest: Checkpoint | None = None
        self._before: Checkpoint | None = None  # The finished stage that this one follows.
        self.earlier: Checkpoint | None = load(path) if Path(path).exists() else None
        if not isinstance(self.earlier, Checkpoint | None):
            raise InputError(f"{path} is no checkpoint of a fit, and would be lost. Rename it.")

    def start(self, proposed: Floats) -> Floats:
        """Return where the fit began, if it has."""
        if self.earlier is None:
            return proposed
        if self.earlier.start.shape != proposed.shape:
            raise self._foreign()
        return self.earlier.start

    def begin(self, first: Point | None) -> None:
        """Take note of the objective at the start, or raise if the file is another fit's."""
        if first is not None:
            self._start, self._signature = first.weights, np.append(first.value, first.gradient)
            self._latest = Checkpoint(
                self._start, self._signature, self._start, np.array([first.value])
            )
        # A later stage is recognised by the one before it.
        if self.earlier is not None and self._before is None:
            known = self.earlier.signature
            rounding = 1e-9 * np.abs(known) + 1e-12 * np.abs(known).max()
            if first is None or (np.abs(self._signature - known) > rounding).any():
                raise self._foreign()

    def keep(self, weights: Floats, trace: Floats) -> None:
        if self.earlier and self.earlier.later:  # This stage had finished, and must not move.
            return
        self._latest = reached = Checkpoint(self._start, self._signature, weights, trace)
        (reached if self._before is None else replace(self._before, later=reached)).save(self._path)

    def next_stage(self) -> "CheckpointFile":
        """Return the same file, for a search that goes on from the end of this one."""
        stage = copy.copy(self)
        finished = self.earlier if self.earlier and self.earlier.later else self._latest
        stage._before, stage.earlier = finished, self.earlier and self.earlier.later
        return stage

    def _foreign(self) -> InputError:
        return InputError(
            f"{self._path} is the checkpoint of a fit with other data or settings. Delete it, or "
            "name another file."
        )
