"""The engine of `Mixture` for one-shot choices, where each person can have draws of their own.

A person's draws are centred and scaled on their posterior, and weighted back to the prior, as in
adaptive quadrature (Pinheiro and Bates, 1995). Draws from the prior mostly fall where that person's
choices are all but impossible. The kernel takes eight draws at a time, as SIMD lanes.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from ulterior.analyse.populations.mixture import Derivatives, point_of
from ulterior.analyse.populations.tastes import Tastes, normal_draws
from ulterior.core.arrays import grouped, members
from ulterior.core.native.jit import kernel, lean
from ulterior.core.native.simd import (
    WIDTH,
    aligned_zeros,
    exp,
    larger,
    load,
    log,
    padded,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from ulterior.core.resources import require_memory
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.objective import Curvature, Point
from ulterior.estimate.samples import Sample, Units

_WORK_IN_A_PART, _MOST_PARTS = 200_000, 64  # In options times draws.
_ROTATIONS = 1024
_MOST_CENTRINGS, _SETTLED = 30, 0.1
_UNUSED = -1e300


class _Panel(NamedTuple):
    """Where each person's choices begin, and each choice's alternatives; see `Sample`."""

    people: Ints
    options: Ints
    features: Floats
    within: Floats
    factors: Floats


class _Model(NamedTuple):
    """`Tastes` at some parameters. `columns` is each one's z, or k for a z that is always 1."""

    parameters: Floats
    rows: Ints
    columns: Ints
    is_log: Bools


class _Draws(NamedTuple):
    """Person n has z = means[n] + roots[n] u for each of the `points` u, shape (k, draws)."""

    points: Floats
    log_shares: Floats
    means: Floats
    roots: Floats
    log_volumes: Floats


class Posteriors(NamedTuple):
    """For each person: log L, its gradient, and the posterior moments of z and of the weights."""

    logs: Floats
    scores: Floats
    z_products: Floats
    weights: Floats
    squares: Floats
    effective_draws: Floats


@dataclass(frozen=True)
class SimulatedLogit:
    """An `Objective`. The draws stay as they are while the parameters move, until `centred`."""

    panel: _Panel
    units: Units
    tastes: Tastes
    count: int
    seed: int
    means: Floats
    roots: Floats

    @classmethod
    def of(cls, sample: Sample, tastes: Tastes, count: int, seed: int) -> Self | None:
        """Return it with draws from the prior; or None if a choice needs a solve."""
        if (found := sample.alternatives()) is None:
            return None
        units, k = sample.units, len(tastes.random)
        size = 8.0 * len(units) * (3 * len(tastes.names) + 6 * (k + 1) ** 2)
        require_memory(size, "Each person's draws", "Let fewer weights vary.")
        people, order = grouped(units.codes, len(units))
        options, rows = members(found[0], order)
        panel = _Panel(people, options, found[1][rows], units.within[order], units.factors)
        roots = np.tile(np.eye(k), (len(units), 1, 1))
        return cls(panel, units, tastes, count, seed, np.zeros((len(units), k)), roots)

    def at(self, weights: Floats) -> Point:
        found, known, lost = self._run(weights, curved=True)
        factors, noise = self.units.factors, np.zeros(len(weights))
        derivatives = Derivatives(found.scores, Curvature(known, noise), lost)
        value, gradient = float(factors @ found.logs), factors @ found.scores
        return point_of(weights, value, gradient, self.units, lambda _: derivatives, 0.0)

    def posteriors(self, parameters: Floats) -> Posteriors:
        return self._run(parameters, curved=False)[0]

    def centred(self, parameters: Floats) -> Self:
        """Return it with each person's draws matched to the mean and spread of the posterior."""
        now, k = self, self.means.shape[1]
        for _ in range(_MOST_CENTRINGS):
            found = now.posteriors(parameters)
            means = found.z_products[:, k, :k]
            seen = found.z_products[:, :k, :k] - means[:, :, None] * means[:, None, :]
            # A few effective draws show little of a spread, so it then shrinks only by steps.
            trust = (found.effective_draws / (found.effective_draws + k + 1))[:, None, None]
            roots = np.linalg.cholesky(trust * seen + (1 - trust) * 0.7 * now.roots @ now.roots.mT)
            moves = np.linalg.solve(roots, (means - now.means)[..., None])
            shrinking = np.log(np.einsum("nii->ni", now.roots) / np.einsum("nii->ni", roots))
            now = replace(now, means=means, roots=roots)
            if np.mean(moves**2) + 2 * np.mean(shrinking**2) < _SETTLED**2 + 4 / self.count:
                break
        return now

    def _run(self, parameters: Floats, curved: bool) -> tuple[Posteriors, Floats, Floats]:
        tastes, (n, k), d = self.tastes, self.means.shape, len(self.tastes.features)
        columns = np.append(np.full(d, k), tastes.cells[1])
        is_log = np.isin(np.arange(d), tastes.random[tastes.is_log])
        model = _Model(np.ascontiguousarray(parameters), tastes.rows, columns, is_log)
        shapes = (), parameters.shape, (k + 1, k + 1), (d,), (d,), ()
        found = Posteriors(*(np.empty((n, *shape)) for shape in shapes))
        work = (self.panel.options + np.arange(len(self.panel.options)))[self.panel.people]
        n_parts = int(np.clip(work[-1] * self.count // _WORK_IN_A_PART, 1, _MOST_PARTS))
        cuts = np.append(np.searchsorted(work, np.arange(n_parts) * work[-1] / n_parts), n)
        run = partial(_run_part, self.panel, model, self._draws(), curved, found)
        known, squares = np.sum(map_threads(run, list(pairwise(cuts))), axis=0)
        known, squares = (each + np.tril(each, -1).T for each in (known, squares))
        return found, known, squares - found.scores.T @ (self.units.factors[:, None] * found.scores)

    def _draws(self) -> _Draws:
        """Each person's points are turned by a rotation, so that their errors do not add up."""
        (n, k), room = self.means.shape, padded(self.count) - self.count
        points, log_shares = normal_draws(self.count, k, self.seed)
        turns = np.random.default_rng(self.seed).normal(size=(min(n, _ROTATIONS), k, k))
        turns, signs = np.linalg.qr(turns)
        turns *= np.sign(np.einsum("nii->ni", signs))[:, None, :]
        return _Draws(
            np.ascontiguousarray(np.pad(points.T, ((0, 0), (0, room)))),
            np.append(log_shares + np.sum(points**2, axis=1) / 2, np.full(room, _UNUSED)),
            np.ascontiguousarray(self.means),
            self.roots @ np.resize(turns, (n, k, k)),
            np.log(np.einsum("nii->ni", self.roots)).sum(axis=1),
        )


class _Lanes(NamedTuple):
    """Work space, in which each entry is a vector: a number for each of eight draws."""

    z: Floats
    weights: Floats
    slopes: Floats
    odds: Floats
    mean: Floats
    gradient: Floats
    information: Floats


def _run_part(
    panel: _Panel, model: _Model, draws: _Draws, curved: bool, found: Posteriors, part: Any
) -> Floats:
    p, d, k = len(model.rows), len(model.is_log), len(draws.points)
    longest = int(
        np.diff(panel.options[panel.people[part[0]] : panel.people[part[1]] + 1]).max(initial=1)
    )
    lanes = _Lanes(*(aligned_zeros(WIDTH * n) for n in (k + 1, d, p, longest, d, d, d * d)))
    sums = aligned_zeros(WIDTH * (2 + p + 2 * d + (k + 1) * (k + 2) // 2 + curved * p * (p + 1)))
    totals = np.zeros((2, p, p))
    _integrate(panel, model, draws, curved, part[0], part[1], lanes, sums, found, totals)
    return totals


@lean
def _get(array: Floats, at: int) -> Any:
    return load(array, at * WIDTH)


@lean
def _put(array: Floats, at: int, vector: Any) -> None:
    store(array, at * WIDTH, vector)


@lean
def _add(sums: Floats, at: int, vector: Any) -> int:
    _put(sums, at, _get(sums, at) + vector)
    return at + 1


@kernel
def _integrate(
    panel: _Panel,
    model: _Model,
    draws: _Draws,
    curved: bool,
    first: int,
    stop: int,
    lanes: _Lanes,
    sums: Floats,
    found: Posteriors,
    totals: Floats,
) -> None:
    """Average over each person's draws. The sums are kept in units of the likeliest so far."""
    for person in range(first, stop):
        top = _UNUSED / 2
        for at in range(len(sums)):
            sums[at] = 0.0
        for draw in range(0, len(draws.log_shares), WIDTH):
            logs = _draw(model, draws, person, draw, lanes)
            logs += _choose(panel, person, curved, lanes)
            highest = reduce_max(logs)
            if highest > top:
                shrink, top = np.exp(top - highest), highest
                for at in range(len(sums)):
                    sums[at] *= shrink
            _accumulate(model, curved, exp(logs - splat(top)), lanes, sums)
        _finish(person, curved, panel.factors[person], sums, found, totals)
        found.logs[person] += top + draws.log_volumes[person]


@lean
def _draw(model: _Model, draws: _Draws, person: int, draw: int, lanes: _Lanes) -> Any:
    """Set z, the weights and their slopes, as in `Tastes.components`. Return the log shares."""
    (k, count), d = draws.points.shape, len(model.is_log)
    logs = load(draws.log_shares, draw)
    for i in range(k):
        z = splat(draws.means[person, i])
        for j in range(k):
            z += splat(draws.roots[person, i, j]) * load(draws.points, j * count + draw)
        _put(lanes.z, i, z)
        logs -= splat(0.5) * z * z
    _put(lanes.z, k, splat(1.0))
    for i in range(d):
        _put(lanes.weights, i, splat(0.0))
    for at in range(d, len(model.rows)):
        shift = splat(model.parameters[at]) * _get(lanes.z, model.columns[at])
        _add(lanes.weights, model.rows[at], shift)
    for i in range(d):
        shift, centre = _get(lanes.weights, i), splat(model.parameters[i])
        growth = exp(shift) if model.is_log[i] else splat(1.0)
        _put(lanes.slopes, i, growth)
        _put(lanes.weights, i, centre * growth if model.is_log[i] else centre + shift)
    for at in range(d, len(model.rows)):
        row, z = model.rows[at], _get(lanes.z, model.columns[at])
        _put(lanes.slopes, at, z * _get(lanes.weights, row) if model.is_log[row] else z)
    return logs


@lean
def _choose(panel: _Panel, person: int, curved: bool, lanes: _Lanes) -> Any:
    """Return the log-probability of a person's choices, and set its derivatives in the weights."""
    x, d, logs = panel.features, panel.features.shape[1], splat(0.0)
    for i in range(d):
        _put(lanes.gradient, i, splat(0.0))
    for at in range(d * d if curved else 0):
        _put(lanes.information, at, splat(0.0))
    for choice in range(panel.people[person], panel.people[person + 1]):
        first, times = panel.options[choice], splat(panel.within[choice])
        n_options, best = panel.options[choice + 1] - first, splat(0.0)  # The one taken earns 0.
        for option in range(n_options):
            reward = splat(0.0)
            for i in range(d):
                reward += splat(x[first + option, i]) * _get(lanes.weights, i)
            _put(lanes.odds, option, reward)
            best = larger(best, reward)
        total = exp(splat(0.0) - best)
        for option in range(n_options):
            odds = exp(_get(lanes.odds, option) - best)
            _put(lanes.odds, option, odds)
            total += odds
        logs -= times * (best + log(total))
        share = splat(1.0) / total
        for i in range(d):
            mean = splat(0.0)
            for option in range(n_options):
                mean += splat(x[first + option, i]) * _get(lanes.odds, option)
            mean *= share
            _put(lanes.mean, i, mean)
            _add(lanes.gradient, i, splat(0.0) - times * mean)
            for j in range(i + 1 if curved else 0):
                square = splat(0.0)
                for option in range(n_options):
                    product = x[first + option, i] * x[first + option, j]
                    square += splat(product) * _get(lanes.odds, option)
                covariance = square * share - mean * _get(lanes.mean, j)
                _add(lanes.information, i * d + j, times * covariance)
    return logs


@lean
def _accumulate(model: _Model, curved: bool, chances: Any, lanes: _Lanes, sums: Floats) -> None:
    """Add these draws' part to each sum, in the order that `_finish` reads them."""
    d, at = len(model.is_log), _add(sums, _add(sums, 0, chances), chances * chances)
    for i in range(d):
        part = chances * _get(lanes.weights, i)
        at = _add(sums, _add(sums, at, part), part * _get(lanes.weights, i))
    for i in range(len(lanes.z) // WIDTH):
        for j in range(i + 1):
            at = _add(sums, at, chances * _get(lanes.z, i) * _get(lanes.z, j))
    for p in range(len(model.rows)):
        row, part = model.rows[p], chances * _get(lanes.slopes, p)
        pull = _get(lanes.gradient, row)
        at = _add(sums, at, part * pull)
        for q in range(p + 1 if curved else 0):
            other, slope = model.rows[q], _get(lanes.slopes, q)
            known = _get(lanes.information, max(row, other) * d + min(row, other))
            square = part * _get(lanes.gradient, other)
            if row == other and p >= d and model.is_log[row]:
                square += chances * _get(lanes.z, model.columns[p])
            at = _add(sums, _add(sums, at, part * slope * known), square * slope * pull)


@lean
def _finish(
    person: int, curved: bool, factor: float, sums: Floats, found: Posteriors, totals: Floats
) -> None:
    total, at = reduce_sum(_get(sums, 0)), 2
    found.logs[person] = np.log(total)
    found.effective_draws[person] = total**2 / reduce_sum(_get(sums, 1))
    for i in range(found.weights.shape[1]):
        found.weights[person, i] = reduce_sum(_get(sums, at)) / total
        found.squares[person, i] = reduce_sum(_get(sums, at + 1)) / total
        at += 2
    for i in range(found.z_products.shape[1]):
        for j in range(i + 1):
            mean = reduce_sum(_get(sums, at)) / total
            found.z_products[person, i, j] = found.z_products[person, j, i] = mean
            at += 1
    for p in range(found.scores.shape[1]):
        found.scores[person, p] = reduce_sum(_get(sums, at)) / total
        at += 1
        for q in range(p + 1 if curved else 0):
            totals[0, p, q] += factor * reduce_sum(_get(sums, at)) / total
            totals[1, p, q] += factor * reduce_sum(_get(sums, at + 1)) / total
            at += 2
