"""Bandits compared by their regret over many seeds."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ulterior.bandits.online.live import Bandit
from ulterior.bandits.online.multi_armed import ExploreThenCommit, MultiArmed
from ulterior.bandits.online.rules import new_streams
from ulterior.bandits.online.runs import BanditProblem, Schedule, play_compiled, play_live
from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_count, check_share
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable, interval_columns
from ulterior.core.intervals import critical_value, mean_interval
from ulterior.core.resources import require_memory
from ulterior.core.text import counted, listing, number
from ulterior.core.types import Floats, Ints, Seed
from ulterior.model.labels import Labels, label_key

_POINTS = 200


@dataclass(frozen=True, eq=False, repr=False)
class RegretCurve(Saveable):
    """One bandit's regret: the summed gaps between the best arm's mean and the chosen arm's.

    Attributes:
        regret: The regret so far, of shape (seeds, the simulation's `rounds`).
        pulls: How often each arm was played, of shape (seeds, arms).
        level: The confidence level of `band`, and the share of runs within `spread`.
        stuck: For a rule that commits, the regret of a run that commits to the second-best arm.
        predictive: Whether `spread` is for a further run, and not just the middle of these.
    """

    regret: Floats
    pulls: Ints
    level: float
    stuck: Floats | None = None
    predictive: bool = False

    @property
    def mean(self) -> Floats:
        """The mean regret over the seeds."""
        return np.asarray(self.regret.mean(axis=0))

    @cached_property
    def band(self) -> Floats:
        """An interval for the mean at each point, as rows (low, high); NaN for one seed."""
        return np.transpose([self.interval_at(point) for point in range(self.regret.shape[1])])

    def interval_at(self, point: int) -> tuple[float, float]:
        """Return one column of `band`. It allows for a run as bad as the worst seen, or `stuck`."""
        if len(runs := self.regret[:, point]) == 1:
            return math.nan, math.nan
        worst = runs.max(initial=0 if self.stuck is None else self.stuck[point])
        low, high = mean_interval(runs, runs.min(), worst, self.level)
        return max(low, 0), high

    @property
    def spread(self) -> Floats:
        """The range in which single runs fall, as rows (low, high)."""
        n_seeds, tail = len(self.regret), (1 - self.level) / 2
        if not self.predictive:
            return np.quantile(self.regret, [tail, 1 - tail], axis=0)
        low, high = np.quantile(self.regret, [tail, 1 - tail], axis=0, method="weibull")
        if tail * (n_seeds + 1) < 1:  # Even the best and the worst of so few lie too close.
            deviation = self.regret.std(axis=0, ddof=1) * math.sqrt(1 + 1 / n_seeds)
            reach = critical_value(self.level, n_seeds - 1) * deviation
            low, high = np.clip(self.mean - reach, 0, low), np.maximum(self.mean + reach, high)
        return np.array([low, high])


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Exportable):
    """The `curves` of several bandits by name, each measured after the numbers of `rounds`."""

    arms: Labels
    rounds: Ints
    curves: dict[str, RegretCurve]
    n_seeds: int
    delay: int
    level: float

    @property
    def horizon(self) -> int:
        return int(self.rounds[-1])

    def __getitem__(self, name: str) -> RegretCurve:
        return self.curves[name]

    def as_json(self) -> dict[str, Any]:
        """Return each bandit's final regret, curve, bands and mean pulls, as plain values."""
        bandits = {
            name: {
                "regret": float(curve.mean[-1]),
                "pulls": dict(zip(self.arms, curve.pulls.mean(axis=0).tolist(), strict=True)),
                **{part: getattr(curve, part).tolist() for part in ("mean", "band", "spread")},
            }
            for name, curve in self.curves.items()
        }
        settings = {name: getattr(self, name) for name in ("horizon", "n_seeds", "delay", "level")}
        return {**settings, "rounds": self.rounds.tolist(), "bandits": bandits}

    def table(self) -> Columns:
        """Return the final regrets, the lowest first: the mean, its interval, and single runs'."""
        names = sorted(self.curves, key=lambda name: self[name].mean[-1])
        mean, spread = (
            np.array([getattr(self[name], part)[..., -1] for name in names]).T
            for part in ("mean", "spread")
        )
        band = np.transpose([self[name].interval_at(-1) for name in names])
        columns = {"bandit": names, "mean_regret": mean}
        columns |= interval_columns(band[0], band[1], self.level)
        return columns | {"runs_from": spread[0], "runs_to": spread[1]}

    def title(self) -> str:
        return "Regret in a simulation"

    def finding(self) -> str:
        table = self.table()
        (best, *others), (least, *more) = table["bandit"], table["mean_regret"]
        said = f"After {counted(self.horizon, 'simulated round')}, {best} has"
        if not others:
            return f"{said} a mean regret of {number(least, 3)}."
        rivals = listing(map("{} for {}".format, (number(each, 3) for each in more), others))
        return f"{said} the lowest mean regret: {number(least, 3)}, against {rivals}."

    def facts(self) -> dict[str, str]:
        late = f", with rewards {counted(self.delay, 'round')} late" if self.delay else ""
        sizes = counted(len(self.arms), "arm"), counted(self.n_seeds, "seed")
        return {"Simulated": f"{', '.join(sizes)}{late}"}

    def __repr__(self) -> str:
        return f"Simulation({listing(self.curves)}; {counted(self.horizon, 'round')})"


def simulate(
    bandits: Bandit | Iterable[Bandit] | Mapping[str, Bandit],
    problem: Any,
    horizon: int,
    *,
    n_seeds: int = 100,
    delay: int = 0,
    level: float = 0.95,
    seed: Seed = None,
) -> Simulation:
    """Play copies of each bandit, from its present state, for `horizon` rounds and many seeds.

    Args:
        bandits: One, several, or {name: bandit}. They are left as they are, and their own seeds
            play no part. All meet the same contexts and the same random draws.
        problem: A `BanditProblem`, or the means of arms that pay 0 or 1: a list or {arm: mean}.
        delay: How many further choices are made before a reward arrives.
        level: The confidence level of the bands.
    """
    named = _named(bandits)
    horizon, n_seeds = check_count("horizon", horizon), check_count("n_seeds", n_seeds)
    delay, level = check_count("delay", delay, least=0), check_share("level", level)
    if not isinstance(problem, BanditProblem):
        first = next(iter(named.values()))
        problem = BanditProblem.of_means(problem, arms=first.arms, reward_range=first.reward_range)
    n_arms, (low, high) = len(problem.arms), problem.reward_range
    for name, bandit in named.items():
        _check_match(name, bandit, problem)
    cells = (len(named) + 2) * (_POINTS + n_arms) + 16 * n_arms + 2 * min(delay, horizon)
    require_memory(8.0 * n_seeds * cells, "This simulation", "Use fewer seeds.")

    rounds = np.unique(np.linspace(0, horizon, _POINTS + 1)[1:].round().clip(1).astype(np.int64))
    schedule = Schedule(problem, rounds, min(delay, horizon), new_streams(seed, n_seeds, 2))
    curves = {}
    for name, bandit in named.items():
        play: Any = play_compiled if isinstance(bandit, MultiArmed) else play_live
        regret, pulls = play(bandit, schedule, f"Simulating {name}")
        stuck = _stuck(bandit, schedule)
        curves[name] = RegretCurve((high - low) * regret, pulls, level, stuck, n_seeds > 1)
    return Simulation(Labels.of(problem.arms, n_arms, "arm"), rounds, curves, n_seeds, delay, level)


def _stuck(bandit: Bandit, schedule: Schedule) -> Floats | None:
    """Return `RegretCurve.stuck`. Such runs can be too rare to show up, and still lift the mean."""
    if not isinstance(bandit, ExploreThenCommit):
        return None
    means = schedule.problem.means.mean(axis=0) * np.ptp(schedule.problem.reward_range)
    gaps, tries = means.max() - means, bandit.n_explore * len(means)
    second = gaps[gaps > 0].min(initial=gaps.max())
    later = np.maximum(schedule.rounds - tries, 0)
    return np.asarray(gaps.mean() * (schedule.rounds - later) + second * later)


def _named(bandits: Any) -> dict[str, Bandit]:
    if not isinstance(bandits, Mapping):
        listed = list(bandits) if isinstance(bandits, Iterable) else [bandits]
        names = [type(bandit).__name__ for bandit in listed]
        bandits = {
            f"{name} {index + 1}" if names.count(name) > 1 else name: bandit
            for index, (name, bandit) in enumerate(zip(names, listed, strict=True))
        }
    if not bandits or not all(isinstance(bandit, Bandit) for bandit in bandits.values()):
        raise InputError("Give one or more bandits to simulate, such as UCB(3).")
    return {str(name): bandit for name, bandit in bandits.items()}


def _check_match(name: str, bandit: Bandit, problem: BanditProblem) -> None:
    if list(map(label_key, bandit.arms)) != list(map(label_key, problem.arms)):
        raise InputError(
            f"{name} has the arms {listing(map(repr, bandit.arms))}, but the problem has "
            f"{listing(map(repr, problem.arms))}. Create it with problem.arms, in that order."
        )
    if bandit.reward_range != problem.reward_range:
        raise InputError(
            f"{name} has the reward_range {bandit.reward_range}, but the problem has "
            f"{problem.reward_range}."
        )
