"""What fitting counted transitions costs, beside counting them and taking them as exact."""

from functools import partial

import numpy as np
from scipy import sparse

import ulterior as ul
from benchmarks.coverage.steps import world
from benchmarks.harness import best_time, seconds
from benchmarks.irl.workloads import grid

STEPS_A_PAIR = 25


def scattered(n_states):
    """Two actions with five successors each, anywhere."""
    rng = np.random.default_rng(0)
    ahead = rng.integers(n_states, size=(2 * n_states, 5))
    ahead[:, 0] = (np.arange(2 * n_states) // 2 + 1) % n_states
    chances = rng.dirichlet(np.full(5, 2.0), 2 * n_states)
    return sparse.csr_array((chances.ravel(), ahead.ravel(), np.arange(0, ahead.size + 1, 5)))


def simulated(transitions, n_features, horizon):
    rng, n_states = np.random.default_rng(1), transitions.shape[1]
    features = rng.normal(size=(n_states, n_features))
    rewards = features.sum(axis=1) * 0.5 / np.sqrt(n_features)
    mdp, length = ul.MDP(transitions, rewards, discount=0.95, horizon=horizon), horizon or 10
    episodes = STEPS_A_PAIR * len(mdp.pairs) // length
    return (
        mdp,
        features,
        ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, episodes, steps=length, seed=rng),
    )


def times(mdp, features, log, repeats=1):
    """Return the seconds to count and fit, jointly and with the counts taken as exact."""
    taken = np.bincount(log.states * mdp.n_actions + log.actions, minlength=len(mdp.pairs))
    given = None if taken.all() else sparse.diags_array(1.0 * (taken == 0)) @ mdp.pair_transitions

    def fit(as_exact):
        counted = ul.count_mdp(log, discount=mdp.discount, horizon=mdp.horizon, partial=given)
        if as_exact:
            vars(counted)["counts"] = None
        assert np.isfinite(ul.maxent_irl(counted, features, log).std_errors).all()

    return [best_time(partial(fit, how), repeats, warm=repeats > 1)[0] for how in (False, True)]


def show(label, pairs):
    joint, exact = np.transpose(pairs)
    worst = f", and {max(joint / exact):.1f}× on the worst log" * (len(pairs) > 1)
    print(
        f"{label}: {seconds(joint.mean())}; as exact {seconds(exact.mean())}; "
        f"{joint.sum() / exact.sum():.1f}× (at most 5×){worst}",
        flush=True,
    )


def counted():
    for n_states, episodes in [(8, 200), (8, 2000), (40, 200), (40, 2000)]:
        place = world(n_states)
        logs = [place.log(np.random.default_rng(seed), episodes) for seed in range(20)]
        label = f"{n_states} states, {logs[0].n_steps:,} steps"
        show(label, [times(place.mdp, place.features, log, 5) for log in logs])
    times(*simulated(scattered(300), 2, 25))  # To compile.
    for shape, transitions in [("scattered", scattered(100_000)), ("on a grid", grid(317))]:
        for horizon in (None, 25):
            for n_features in (2, 8):
                label = f"100,000 states {shape}, horizon {horizon}, {n_features} features"
                show(label, [times(*simulated(transitions, n_features, horizon))])
    for horizon in (None, 25):
        label = f"10,000 states scattered, horizon {horizon}, 64 features"
        show(label, [times(*simulated(scattered(10_000), 64, horizon))])
