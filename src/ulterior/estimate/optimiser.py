"""Maximises an objective with no step size to tune: L-BFGS, steered by the model's curvature.

Newton's method needs the fewest steps, but a Hessian costs several gradients. So a cheap curvature
is the preconditioner, renewed only when a step shows it to be stale, and the secant pairs of L-BFGS
correct it in between. The exact Hessian is computed once, to confirm the top and give the errors.
"""

import copy
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ulterior.core import progress
from ulterior.core.archive.file import Saveable, load
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, check_writable
from ulterior.core.types import Floats
from ulterior.estimate.inference import COLLAPSED, directions_of
from ulterior.estimate.objective import Curvature, Objective, Point

MAX_ITERATIONS = 5000

# The Newton decrement is the squared distance to the top, measured in standard errors.
AIM = 1e-10
_CONFIRMED = 1e-8
_GOOD_ENOUGH_AT_ROUNDING = 1e-5
_RELATIVE_AIM_WITHOUT_MATRIX = 1e-13
_STALE = 0.15  # A step that leaves more of its slope than this was planned on poor curvature.
_STEPS_BEFORE_EXACT = 10
_SADDLE = -1e-6
_PAIRS_KEPT = 20
_LONG, _LONG_PAIRS_KEPT = 100_000, 8  # With so many weights, each pair costs a good part of a pass.

_STEPS_OF_A_LEAD, _AIM_OF_A_LEAD = 20, 1.0
_CHEAP_CURVATURE = 3  # In evaluations. A dearer one would not repay its gain over a lead's.

# The line search.
_SUFFICIENT_RISE = 1e-4
_STILL_STEEP = 0.7
_ROUNDING = 1e-9
_MOST_TRIALS = 60
_LONGEST = 100.0


@dataclass(frozen=True)
class Maximum:
    """Where the search ended.

    Attributes:
        trace: The value at the start and after each step.
        first: The curvature at the start.
        information: Minus the exact Hessian, unless there are too many weights for a matrix.
        informed: The point at which that was found: the last, or within a whisker of it.
        was_stopped: Whether the caller's own test ended it.
    """

    point: Point
    trace: Floats
    converged: bool
    first: Curvature
    information: Curvature | None
    informed: Point
    was_stopped: bool

    def is_clear(self, start: Floats) -> bool:
        """Return whether it is a top, at which no weight can be unidentified or unbounded."""
        if not self.converged or self.information is None:
            return False
        return directions_of(self.information, self.first, self.point.weights - start).is_clear


class Lead(NamedTuple):
    """The top of a rough objective, with its curvature at the start and there."""

    weights: Floats
    first: Curvature
    last: Curvature

    @classmethod
    def of(cls, rough: Objective, start: Floats) -> Self | None:
        """Return None unless the top is clear: from any other, there may be no way back."""
        top = maximise(rough, start, _STEPS_OF_A_LEAD, aim=_AIM_OF_A_LEAD)
        if top is None or top.information is None or not top.is_clear(start):
            return None
        return cls(top.point.weights, top.first, top.information)


def maximise(
    objective: Objective,
    start: Floats,
    max_iterations: int = MAX_ITERATIONS,
    *,
    stop: Callable[[Point], bool] | None = None,
    checkpoint: "CheckpointFile | None" = None,
    aim: float = AIM,
    lead: Lead | None = None,
) -> Maximum | None:
    """Ascend from `start`, or on from a checkpoint; return None if the objective diverges there.

    Args:
        stop: Is shown the start and the point after each step, and says whether to end there.
        aim: The Newton decrement at which the top is reached.
        lead: A short cut. If it misleads, or leaves any weight in doubt, the search begins again
            without it.
    """
    stop = stop or (lambda _: False)
    if lead and (search := _Search(objective, start, checkpoint, aim)).follow(lead):
        top = search.run(max_iterations, stop)
        if top.was_stopped or top.is_clear(start) or len(top.trace) > max_iterations:
            return top
    search = _Search(objective, start, checkpoint, aim)
    return search.run(max_iterations, stop) if search.begin() else None


class EarlyStopping:
    """A `stop` for a network's parameters, which keeps the last that were about the best.

    Args:
        gain: A rise that is worth going on for.
        slack: How far below its best the score of the `kept` parameters may be.
        watch: Gives the score of some parameters, if that is not the objective's own value.
    """

    kept: Floats

    def __init__(
        self, gain: float, slack: float = 0.0, watch: Callable[[Floats], float] | None = None
    ) -> None:
        self._gain, self._slack, self._watch = gain, slack, watch
        self._best = self._mark = -math.inf
        self._steps = self._marked_at = 0

    def __call__(self, point: Point) -> bool:
        score = self._watch(point.weights) if self._watch else point.value
        self._best, self._steps = max(self._best, score), self._steps + 1
        if score >= self._best - self._slack:
            self.kept = point.weights
        if score > self._mark + self._gain:
            self._mark, self._marked_at = score, self._steps
        return self._steps - self._marked_at > 10 + self._marked_at // 10


class _Search:
    def __init__(
        self, objective: Objective, start: Floats, file: "CheckpointFile | None", aim: float
    ) -> None:
        self._objective, self._file, self._least_aim = objective, file, aim
        self._start = file.start(start) if file else start
        self._pairs: deque[tuple[Floats, Floats, float]] = deque(
            maxlen=_PAIRS_KEPT if len(start) < _LONG else _LONG_PAIRS_KEPT
        )
        self._exact = False  # Whether the curvature in use is the exact Hessian.
        self._age = 0  # Steps taken since it was computed.
        self._way_off_saddle: Floats | None = None

    def begin(self) -> bool:
        point = self._evaluate(self._start)
        if self._file:
            self._file.begin(point)
        if point is None:
            return False
        self._point, self._trace = point, [point.value]
        self._first = point.curvature()
        self._has_matrix = self._first.matrix.ndim == 2
        self._use(self._first)
        # A resumed fit still visits its start, whose curvature tells unbounded from unidentified.
        earlier = self._file.earlier if self._file else None
        if earlier and (reached := self._evaluate(earlier.weights)):
            self._point, self._trace = reached, earlier.trace.tolist()
            self._renew(exact=False)
        return True

    def follow(self, lead: Lead) -> bool:
        """Begin at the lead's weights, and return whether the top seems nearer from there."""
        if self._file:
            self._file.begin(self._evaluate(self._start))
        if (point := self._evaluate(lead.weights)) is None:
            return False
        self._point, self._trace, self._first = point, [point.value], lead.first
        self._has_matrix, travel = True, lead.weights - self._start
        self._use(lead.last, is_borrowed=True)
        if point.gradient @ self._direction() > travel @ lead.last.matrix @ travel:
            return False
        if point.curvature_cost < _CHEAP_CURVATURE:
            self._renew(exact=False)
        return True

    def run(self, max_iterations: int, stop: Callable[[Point], bool]) -> Maximum:
        converged, stopped = False, stop(self._point)
        while len(self._trace) <= max_iterations and not stopped:
            iterations = len(self._trace) - 1
            direction = self._direction()
            decrement = float(self._point.gradient @ direction)
            progress.report("Fitting", f"step {iterations}, about {decrement / 2:.2g} left to gain")
            confirming = self._age == 0 and (self._exact or not self._has_matrix)
            if decrement < self._aim() * (_CONFIRMED / AIM if confirming else 1):
                if not confirming:
                    self._renew(exact=self._has_matrix)
                    continue
                if not self._leave_saddle():
                    converged = True
                    self._point = self._polished(direction)
                    break
            elif (point := _line_search(self._evaluate, self._point, direction)) is not None:
                self._advance(point, direction)
            elif confirming:
                converged = decrement < _GOOD_ENOUGH_AT_ROUNDING
                break
            else:
                self._renew(exact=self._has_matrix)
                continue
            self._trace.append(self._point.value)
            if self._file:
                self._file.keep(self._point.weights, np.array(self._trace))
            stopped = stop(self._point)
        if self._has_matrix and not (self._exact and self._age == 0):
            self._renew(exact=True)
        information, trace = self._curvature if self._has_matrix else None, np.array(self._trace)
        return Maximum(
            self._point, trace, converged, self._first, information, self._informed, stopped
        )

    def _aim(self) -> float:
        relative = 1e-18 if self._has_matrix else _RELATIVE_AIM_WITHOUT_MATRIX
        return max(self._least_aim, relative * abs(self._point.value))

    def _evaluate(self, weights: Floats) -> Point | None:
        point = self._objective.at(weights)
        is_finite = point and math.isfinite(point.value) and np.isfinite(point.gradient).all()
        return point if is_finite else None

    def _renew(self, exact: bool) -> None:
        self._exact = exact
        self._use(self._point.information() if exact else self._point.curvature())

    def _use(self, curvature: Curvature, is_borrowed: bool = False) -> None:
        """Make `curvature` the preconditioner, leaving out the directions that do not matter."""
        self._curvature, self._informed, self._age = curvature, self._point, 0
        self._lacks_scale = is_borrowed or not self._has_matrix
        self._pairs.clear()
        if not self._has_matrix:
            alive = curvature.matrix > curvature.noise
            self._inverse = alive / np.where(alive, curvature.matrix, 1)
            return
        found = directions_of(curvature, self._first, self._point.weights - self._start)
        sizes = np.maximum(np.abs(found.curvatures), 1e-15)
        # A flat direction that is still steep has been overshot, not exhausted.
        gains = (found.basis.T @ self._point.gradient) ** 2 / np.maximum(sizes, COLLAPSED)
        live = ~found.collapsed() | (gains > 1e-2)
        self._inverse = (found.basis[:, live] / sizes[live]) @ found.basis[:, live].T
        self._way_off_saddle = None
        if len(sizes) and found.curvatures[0] < _SADDLE:
            self._way_off_saddle = found.basis[:, 0] / math.sqrt(sizes[0])

    def _direction(self) -> Floats:
        """Return the quasi-Newton step, by the two-loop recursion."""
        direction, shares = self._point.gradient.copy(), []
        for step, fall, bend in reversed(self._pairs):
            shares.append(step @ direction / bend)
            direction -= shares[-1] * fall
        times = np.matmul if self._has_matrix else np.multiply
        direction = times(self._inverse, direction)
        if self._lacks_scale and self._pairs:  # It has the proportions; the last step, the scale.
            _, fall, bend = self._pairs[-1]
            direction *= bend / (fall @ times(self._inverse, fall))
        for step, fall, bend in self._pairs:
            direction += (shares.pop() - fall @ direction / bend) * step
        return direction

    def _advance(self, point: Point, direction: Floats) -> None:
        before, self._point = self._point, point
        step, fall = point.weights - before.weights, before.gradient - point.gradient
        promised, bend = before.gradient @ step, step @ fall
        if bend > 1e-8 * promised > 0:
            self._pairs.append((step, fall, float(bend)))
        self._age += 1
        planned = before.gradient @ direction
        stale = not bend or max(abs(bend / promised - 1), abs(promised / planned - 1)) > _STALE
        cost = point.curvature_cost
        if self._has_matrix and self._age >= (cost if stale else 6 + 3 * cost):
            # Where the model fits badly, the cheap curvature is wrong however fresh it is.
            self._renew(self._exact or (bool(stale) and len(self._trace) >= _STEPS_BEFORE_EXACT))

    def _leave_saddle(self) -> bool:
        """Step uphill from a stationary point that is no maximum, if this is one."""
        if self._way_off_saddle is not None:
            for length in (1, -1, 0.1, -0.1, 0.01, -0.01):
                trial = self._evaluate(self._point.weights + length * self._way_off_saddle)
                if trial is not None and trial.value > self._point.value + 0.01 * length**2:
                    self._point = trial
                    self._renew(exact=False)
                    return True
        return False

    def _polished(self, direction: Floats) -> Point:
        """Take the last Newton step, which is too short to change the Hessian."""
        if self._has_matrix and direction.any():
            trial = self._evaluate(self._point.weights + direction)
            slope = self._point.gradient @ direction
            if trial is not None and trial.gradient @ self._inverse @ trial.gradient < slope:
                return trial
        return self._point


def _line_search(
    evaluate: Callable[[Floats], Point | None], origin: Point, direction: Floats
) -> Point | None:
    """Return a better point along `direction`, trying its full length first; or None."""
    slope = float(origin.gradient @ direction)
    length, best, shortened = 1.0, None, False
    for _ in range(_MOST_TRIALS):
        trial = evaluate(origin.weights + length * direction)
        if trial is not None and _is_better(trial, origin, length * direction):
            if best is not None and trial.value <= best.value:
                break
            best = trial
            steep = trial.gradient @ direction > _STILL_STEEP * slope
            if shortened or not steep or length > _LONGEST:
                break
            length *= 3
        elif best is not None:
            break
        else:
            shortened = True
            length *= 0.5 if trial is None else _parabola(origin, trial, length * slope)
    return best


def _is_better(trial: Point, origin: Point, step: Floats) -> bool:
    promised, rise = float(origin.gradient @ step), trial.value - origin.value
    rounding = _ROUNDING * (1 + abs(origin.value))
    if promised > rounding:
        return rise >= _SUFFICIENT_RISE * promised
    # So near the top, values differ by less than their rounding, but slopes can still be trusted.
    return rise > -10 * rounding and float(trial.gradient @ step) > -0.8 * promised


def _parabola(origin: Point, trial: Point, promised: float) -> float:
    """Return the share of a failed step at which a parabola through both points peaks."""
    shortfall = promised - (trial.value - origin.value)
    return min(max(0.5 * promised / shortfall, 0.1), 0.5) if shortfall > 0 else 0.5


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
            trace = np.array([first.value])
            self._latest = Checkpoint(self._start, self._signature, self._start, trace)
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
