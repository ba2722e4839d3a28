"""A population's outcome in a world, as a function of its fit's parameters, and the error in that.

Each member of the population is solved for, and their amounts are added up. Errors are by the
delta method: the sum is taken again a short step along each axis of the fit's covariance.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy.special import expit, logit

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.intervals import critical_value
from ulterior.core.progress import report
from ulterior.core.text import listing
from ulterior.core.types import Bools, Floats
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import NUDGE, LinearFit, Unseen
from ulterior.estimate.outcomes import Counterfactual, Member, Outcome, World
from ulterior.estimate.samples import UnansweredError

Numbers: TypeAlias = Callable[[Floats], Floats]
Sizes: TypeAlias = list[tuple[str, int]]
"""The name and the length of each run in a row of numbers."""

ByName: TypeAlias = Mapping[str, Any] | None

MOST_WEIGHTS_FOR_INTERVALS = 200
STEP_IN_ERRORS = 1e-3

_MOST_MEMBERS_KEPT = 12
_COUNTS = ("decisions", "occupancy", "flow", "count of")


class Reweighting(NamedTuple):
    """Takes each member's weights w to factors × w + shifts."""

    factors: Floats
    shifts: Floats

    @classmethod
    def of(
        cls, fit: Fit, weights: ByName = None, scale: ByName = None, shift: ByName = None
    ) -> Self:
        """Return the change that gives some weights new values, or scales or shifts them."""
        values, factors, shifts = (
            {} if x is None else dict(x.items()) for x in (weights, scale, shift)
        )
        if not (values or factors or shifts):
            return UNCHANGED  # type: ignore[return-value]
        if both := sorted({*values} & {*factors, *shifts}):
            raise InputError(f"Give {both[0]!r} a new weight or a change to its own, not both.")
        if not isinstance(fit, LinearFit):
            raise fit.refusal("change a weight")
        base = fit.base
        found = cls(np.ones(len(base.names)), np.zeros(len(base.names)))
        for into, name, given in [
            (found.factors, "weights", dict.fromkeys(values, 0)),
            (found.shifts, "weights", values),
            (found.factors, "scale", factors),
            (found.shifts, "shift", shifts),
        ]:
            into[list(map(base.position, given))] = as_floats(name, list(given.values()))
        if not np.isfinite(found.factors + found.shifts).all():
            raise InputError("New weights, factors and shifts must be finite numbers.")
        return found

    def __call__(self, parameters: Floats) -> Floats:
        changed, count = parameters.copy(), len(self.factors)
        changed[:count] = self.factors * parameters[:count] + self.shifts
        return changed


UNCHANGED = Reweighting(np.zeros(0), np.zeros(0))


class Variant(NamedTuple):
    """A world, and what is done to the weights of those in it."""

    world: World
    changed: Reweighting = UNCHANGED


class Errors(NamedTuple):
    """Standard errors of some numbers, and their covariances with the log of welfare's divisor."""

    own: Floats
    with_divisor: Floats
    of_divisor: float


@dataclass(frozen=True)
class Forecast:
    """A fit's population in the two worlds of a counterfactual.

    Attributes:
        per: The feature in whose units welfare is wanted, if any.
    """

    fit: Fit
    worlds: Counterfactual
    per: str | None = None

    @classmethod
    def of(cls, fit: Fit, changes: Mapping[str, Any], per: str | None = None) -> Self:
        """Return it for the keywords of the fit's `counterfactual`."""
        fit = Fit.checked(fit)
        fit.require_sound()
        if per is not None:
            if not isinstance(fit, LinearFit):
                raise fit.refusal("measure welfare in a feature's units")
            fit.base.position(per)
            fit.require_divisor(per)
        found = cls(fit, worlds_of(fit, changes), per)
        signs = (
            {np.sign(own[found._per]) for own, _ in fit.members(found.parameters)} if per else {1}
        )
        if signs not in ({1}, {-1}):
            raise UnansweredError(
                f"Welfare has no measure in {per}, since its weight is 0 or differs in sign: no "
                "amount of it would make up for the change to all."
            )
        return found

    @cached_property
    def parameters(self) -> Floats:
        """The fit's own weights, and then whatever the worlds take after theirs."""
        fit, given = self.fit, self.worlds.parameters
        if not isinstance(fit, LinearFit) or fit is fit.base:
            return given
        rest = given[len(fit.base.weights) :]
        return np.append(fit.weights, rest if fit.nuisance is None else fit.nuisance)

    def members(self, at: Floats) -> Iterable[Member]:
        """Return the kinds of decider, with shares in the form that the worlds take."""
        if self.worlds.newcomers is not None:
            return self.fit.members_among(self.worlds.newcomers, at)
        return self.fit.members(at, self.worlds.over == "observed")

    def outcome(self, world: World, at: Floats, changed: Reweighting = UNCHANGED) -> Outcome:
        """Return the population's outcome. Any "welfare" follows the value."""
        divisors = []

        def members() -> Iterator[Member]:
            for done, (own, share) in enumerate(self.members(at), 1):
                # A change to the weight does not change what a unit is worth.
                divisors.append(1 if self.per is None else abs(own[self._per]))
                yield Member(changed(own), share)
                if done % 50 == 0:
                    report("Adding up the population", f"member {done:,}")

        world.settle(Member(changed(own), share) for own, share in self.members(at))
        sums, values = world.added_up(members())
        found = world.outcome(sums)
        if self.per is None:
            return found
        welfare = np.divide(values, divisors).sum()
        totals = {"value": found.totals["value"], "welfare": float(welfare)} | found.totals
        return found._replace(totals=totals)

    def behaviour(self, changed: Reweighting) -> dict[str, Any]:
        """Return the `policy` or `model` after the change; or those of a few `members`."""
        few = list(islice(self.members(self.parameters), _MOST_MEMBERS_KEPT + 1))
        are_all = len(few) <= _MOST_MEMBERS_KEPT
        each = [
            self.worlds.after.behaviour(changed(m.parameters))
            for m in few[: len(few) if are_all else 1]
        ]
        if len(few) == 1:
            return each[0]
        network = getattr(each[0].get("model"), "network", None)
        return {
            "members": tuple(x for of in each * are_all for x in of.values()),
            "network": network,
        }

    # Errors.

    @property
    def has_errors(self) -> bool:
        is_small = len(self.fit.names) <= MOST_WEIGHTS_FOR_INTERVALS
        return is_small and getattr(self.fit, "covariance", None) is not None

    def critical_value(self, level: float) -> float:
        return critical_value(level, getattr(self.fit, "degrees_of_freedom", None))

    def errors(self, numbers: Numbers, here: Floats, step: float = STEP_IN_ERRORS) -> Errors:
        """Return the errors of some numbers that are `here` at the fitted parameters."""
        if not self.has_errors:
            return Errors(np.nan * here, np.nan * here, np.nan)
        variances, covariances = np.zeros((2, *here.shape))
        divisor, its_variance = self._log_divisor(self.parameters), 0.0
        for done, at in enumerate(self._nudged(step), 1):
            report("Finding intervals", f"direction {done}")
            slopes = (numbers(at) - here) / step
            its_slope = (self._log_divisor(at) - divisor) / step
            variances += slopes**2
            covariances += slopes * its_slope
            its_variance += its_slope**2
        return Errors(np.sqrt(variances), covariances, its_variance**0.5)

    def loose(self, numbers: Numbers, here: Floats, sizes: Floats) -> Bools:
        """Return which numbers, each of about these sizes, the data do not fix."""
        if (unseen := self._unseen) is None:
            return np.zeros(here.shape, np.bool_)
        at = self.parameters.copy()
        at[: len(unseen.direction)] += NUDGE * unseen.direction
        return np.asarray(np.abs(numbers(at) - here) > NUDGE * unseen.precision * (sizes + 1e-2))

    def require_fixed(self, is_loose: Bools) -> None:
        """Raise if any part of the answer is `loose`."""
        if is_loose.any():
            assert self._unseen is not None
            raise self._unseen.refusal(self._linear)

    def caveats(self) -> list[str]:
        """Return what the intervals allow for, and the fit's own caveats."""
        fit = self.fit
        if not isinstance(fit, LinearFit):
            return fit.caveats()
        said = [
            f"The intervals allow for error in {self.worlds.uncertain}, not in the model's form."
        ]
        if fit.is_fixed.all() and not self.worlds.nudged:
            said = ["The weights were given, so there are no intervals."] * (not self.has_errors)
        elif not self.has_errors:
            said = [
                f"Intervals need a covariance, of at most {MOST_WEIGHTS_FOR_INTERVALS} weights."
            ]
        elif self.worlds.nudged and fit is not fit.base:
            said.append(
                "The transitions' error is that of the pooled fit, and goes with the population's "
                "mean weights as it does with the pooled ones."
            )
        return [*said, *fit.caveats()]

    def _nudged(self, step: float) -> Iterator[Floats]:
        """Yield the parameters after a step along each axis of their covariance."""
        fit, worlds, here = self._linear, self.worlds, self.parameters
        if worlds.nudged and fit is fit.base:
            yield from worlds.nudged(step)
            return
        rest = np.zeros(len(here) - len(fit.weights))
        own = (here + step * np.append(axis, rest) for axis in fit.error_axes().T)
        if not worlds.nudged or fit.base.covariance is None:
            yield from own
            return
        moves = (at - worlds.parameters for at in worlds.nudged(step))
        count, axes = len(fit.base.weights), fit.base.error_axes()
        following = np.array([move[count:] for move in islice(moves, axes.shape[1])])
        mean, inverse = self._mean_weights(here), np.linalg.pinv(step * axes)
        for at in own:
            at[len(fit.weights) :] += (inverse @ (self._mean_weights(at) - mean)) @ following
            yield at
        yield from (here + np.append(0 * fit.weights, move[count:]) for move in moves)

    def _mean_weights(self, at: Floats) -> Floats:
        count, members = len(self._linear.base.weights), self.fit.members(at)
        return np.asarray(sum(self.fit.mean_share(share) * own[:count] for own, share in members))

    def _log_divisor(self, at: Floats) -> float:
        """Of the members' harmonic mean, in which a weight near 0 counts as it does in welfare."""
        if self.per is None:
            return 0.0
        pairs = [
            (own[self._per], self.fit.mean_share(share)) for own, share in self.fit.members(at)
        ]
        weights, shares = np.array(pairs).T
        return -float(np.log(shares @ (1 / np.abs(weights))))

    @cached_property
    def _per(self) -> int:
        return self._linear.base.position(str(self.per))

    @cached_property
    def _unseen(self) -> Unseen | None:
        return self.fit.unseen_direction() if isinstance(self.fit, LinearFit) else None

    @property
    def _linear(self) -> LinearFit:
        return LinearFit.checked(self.fit)


def worlds_of(fit: Fit, changes: Mapping[str, Any]) -> Counterfactual:
    """Return the worlds for those changes that were given, or raise if the fit takes no such."""
    base = fit.base
    changes = {**changes, "over": changes.get("over") or fit.usual_over}
    given = {
        k: v for k, v in changes.items() if v is not None and not (k == "close" and not np.size(v))
    }
    taken = inspect.signature(base.counterfactual).parameters
    if (unknown := [name for name in given if name not in taken]) and "changes" not in taken:
        raise InputError(
            f"A what-if on this fit cannot change {unknown[0]!r}. It takes "
            f"{listing(['weights', 'scale', 'shift', *taken], 12)}."
        )
    worlds = fit.worlds(**given) if fit is base else base.counterfactual(**given)
    fit.require_over(worlds.over)
    return worlds


def marked(sizes: Sizes, *prefixes: str) -> Bools:
    """Return which numbers have a name that begins so."""
    names, lengths = zip(*sizes, strict=True)
    return np.repeat([name.startswith(prefixes) for name in names], lengths)


def largest_of_each(values: Floats, sizes: Sizes) -> Floats:
    """Return, for each number, the largest in its run: that which its rounding goes by."""
    lengths = [length for _, length in sizes]
    return np.repeat(np.fmax.reduceat(values, np.cumsum([0, *lengths[:-1]])), lengths)


def within_bounds(values: Floats, reach: Floats, sizes: Sizes) -> Floats:
    """Return intervals, shape (2, n), that keep a share between 0 and 1 and a count above 0.

    Those are symmetric in the log odds and in the log, where the delta method is also truer.
    """
    is_share, is_count = marked(sizes, "share of"), marked(sizes, *_COUNTS)
    is_share, is_count = is_share & (values > 0) & (values < 1), is_count & (values > 0)
    ends = values + np.outer([-1, 1], reach)
    counts, shares = values[is_count], values[is_share]
    with np.errstate(over="ignore"):
        ends[:, is_count] = counts * np.exp(np.outer([-1, 1], reach[is_count] / counts))
    widths = np.outer([-1, 1], reach[is_share] / (shares * (1 - shares)))
    ends[:, is_share] = expit(logit(shares) + widths)
    return np.asarray(ends)
