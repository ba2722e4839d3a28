"""Link size and the nested model on Borlänge: `python -m benchmarks.routes.richer [case...]`.

The usual method solves the whole network apart for each pair, or each destination. Here it has the
best ordering that SciPy offers and every core, and its link sizes and starts are ready beforehand.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

import ulterior as ul
from benchmarks.harness import best_time, compare, real_data, run_cases, seconds
from ulterior.core.threads import thread_count
from ulterior.routes.varied.likelihood import likelihood_of

FEATURES = ["travel_time", "left_turn", "link_constant", "u_turn"]
REFERENCE = dict(zip(FEATURES, [-2.5, -1, -0.4, -20], strict=True))
_TIMED, _TOLERANCE = 96, 1e-10


class _Usual:
    def __init__(self, trips: Any) -> None:
        network = trips.network
        self.trips, self.n, (self.tails, self.heads) = trips, len(network.links), network.turns
        self.features = np.column_stack([network.turn_attributes[name] for name in FEATURES])

    def factors(self, entries: Any) -> Any:
        arcs = sparse.csc_array((entries, (self.tails, self.heads)), (self.n, self.n))
        options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        return splu(sparse.eye_array(self.n, format="csc") - arcs, "MMD_AT_PLUS_A", **options)

    def one(self, link: int) -> Any:
        return np.bincount([link], minlength=self.n).astype(float)

    def steps(self, trips: Any) -> Any:
        later = ~trips.is_first[1:]
        return trips.network.find_turns(trips.links[:-1][later], trips.links[1:][later])


def _fitted(work: str, features: Sequence[str], **options: Any) -> Any:
    folder = real_data() / "borlange"
    network = ul.io.read_network(folder / "links.csv", turns=folder / "turns.csv")
    trips = ul.io.read_trips(folder / "trips.csv", network)
    ul.routes.fit(trips.select(slice(40)), features, **options, errors="none")  # To compile.
    took, fit = best_time(lambda: ul.routes.fit(trips, features, **options), 1, warm=False)
    print(f"{work}, whole fit: {seconds(took)}; log-likelihood {fit.log_likelihood:.3f}")
    return fit


def _beside(work: str, fit: Any, keys: Any, prepare: Callable[[Any], Callable[[], Any]]) -> None:
    """Time a pass of ours, and the usual method for some of the trips' `keys`, scaled to all."""
    model, trips = fit.model, fit.trips
    whole = likelihood_of(trips, model.features, model.ends)
    ours = best_time(lambda: whole.at(fit.weights), 3)[0]
    timed = np.random.default_rng(0).permutation(np.unique(keys))[:_TIMED]
    jobs, started = [prepare(trips.select(keys == key)) for key in timed], time.perf_counter()
    with ThreadPoolExecutor(thread_count()) as pool:
        found = sum(pool.map(lambda job: job(), jobs))
    theirs = (time.perf_counter() - started) * len(np.unique(keys)) / _TIMED
    some = likelihood_of(trips.select(np.isin(keys, timed)), model.features, model.ends)
    point = some.at(fit.weights)
    np.testing.assert_allclose(found, [point.value, *point.gradient], atol=1e-5)
    compare(f"{work}, a pass", ours, f"SciPy, scaled from {_TIMED} solves,", theirs, 10)


def link_size() -> None:
    if not real_data():
        return
    fit = _fitted("Link size", [*FEATURES, "link_size"], link_size_at=REFERENCE)
    usual = _Usual(fit.trips)
    reference = usual.factors(np.exp(usual.features @ list(REFERENCE.values())))

    def prepare(trips: Any) -> Callable[[], Any]:
        start, goal, steps = trips.links[0], trips.links[-1], usual.steps(trips)
        onward = reference.solve(usual.one(goal))
        sizes = reference.solve(usual.one(start), "T") * onward / onward[start]
        features = np.column_stack([usual.features, (sizes * (1 - usual.one(goal)))[usual.heads]])

        def solve() -> Any:
            weights = np.exp(rewards := features @ fit.weights)
            factors = usual.factors(weights)
            after, before = factors.solve(usual.one(goal)), factors.solve(usual.one(start), "T")
            flows = before[usual.tails] * weights * after[usual.heads] * len(trips) / after[start]
            value = rewards[steps].sum() - len(trips) * np.log(after[start])
            return np.append(value, features[steps].sum(axis=0) - flows @ features)

        return solve

    starts, goals = fit.model.ends.of(fit.trips)
    _beside("Link size", fit, starts.astype(np.int64) * usual.n + goals, prepare)


def link_size_by_default() -> None:
    if real_data():
        _fitted(
            "Link size at the plain fit, with errors that allow for it", [*FEATURES, "link_size"]
        )


def nested() -> None:
    if not real_data():
        return
    fit = _fitted("Nested", FEATURES, nest="own_time,exits")
    usual, own_time = _Usual(fit.trips), fit.network.link_attributes["own_time"]
    n, tails, heads = usual.n, usual.tails, usual.heads
    nests = np.column_stack([own_time, np.bincount(tails, minlength=n)])
    scales, rewards = np.exp(nests @ fit.weights[4:]), usual.features @ fit.weights[:4]
    weights, powers = np.exp(rewards / scales[tails]), scales[heads] / scales[tails]
    plain = usual.factors(weights)

    def prepare(trips: Any) -> Callable[[], Any]:
        goal, steps = usual.one(trips.links[-1]), usual.steps(trips)
        first = np.maximum(plain.solve(goal), 0)

        def solve() -> Any:
            """Value iteration on z = exp(V / μ), and then one linear solve for the gradient."""
            z, last = first, 0 * first
            while (np.abs(z - last) > _TOLERANCE * z).any():
                z, last = np.bincount(tails, weights * z[heads] ** powers, n) + goal, z
            z = np.where(z > 0, z, 1e-300)
            chances = weights * z[heads] ** powers / z[tails] * (z[heads] > 1e-300)
            logs, steep = np.log(np.where(chances > 0, chances, 1)), 1 / scales[tails[steps]]
            seeds = np.bincount(heads[steps], steep, n) - np.bincount(tails[steps], steep, n)
            flows = usual.factors(chances).solve(seeds, "T")[tails] * chances
            by_reward = steep @ usual.features[steps] + flows @ usual.features
            by_scale = -(
                flows * scales[tails] * logs + np.bincount(steps, minlength=len(logs)) * logs
            )
            return np.concatenate([[logs[steps].sum()], by_reward, by_scale @ nests[tails]])

        return solve

    _beside("Nested", fit, fit.trips.destinations("link"), prepare)


if __name__ == "__main__":
    run_cases([link_size, link_size_by_default, nested])
