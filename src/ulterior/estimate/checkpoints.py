"""A file that follows a long fit, so that another process can go on from where it stopped."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ulterior.core.archive import Saveable, load
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, check_writable
from ulterior.core.types import Floats
from ulterior.estimate.line_search import Point


@dataclass(frozen=True, eq=False)
class Checkpoint(Saveable):
    """How far a fit has come.

    Attributes:
        start: The free weights at which it began.
        signature: The objective's value and gradient there, by which the problem is recognised.
        weights: The free weights that it has reached.
        trace: The objective's value at the start and after each step.
    """

    start: Floats
    signature: Floats
    weights: Floats
    trace: Floats


class CheckpointFile:
    """Reads any earlier progress from `path`, and keeps it up to date."""

    def __init__(self, path: FilePath) -> None:
        check_writable(path)
        self._path = path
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
        if self.earlier is not None:
            known = self.earlier.signature
            rounding = 1e-9 * np.abs(known) + 1e-12 * np.abs(known).max()
            if first is None or (np.abs(self._signature - known) > rounding).any():
                raise self._foreign()

    def keep(self, weights: Floats, trace: Floats) -> None:
        Checkpoint(self._start, self._signature, weights, trace).save(self._path)

    def _foreign(self) -> InputError:
        return InputError(
            f"{self._path} is the checkpoint of a fit with other data or settings. Delete it, or "
            "name another file."
        )
