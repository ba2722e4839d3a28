"""Splits that ignore the outcome, and a quick part of the simulation of coverage."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import signal, stats
from sklearn.neighbors import KNeighborsClassifier

import ulterior as ul
from benchmarks.coverage.acting import TRIALS, Lottery
from ulterior.bandits import Log
from ulterior.core.arrays import spread_order


@pytest.mark.parametrize(
    "setting",
    [
        "learned policy, two arms",
        "learned policy, sorted log",
        "log that bars an arm in a few contexts",
        "log of users",
        "log of users who keep one arm",
        "regret, seldom commits wrongly",
        "regret of Thompson sampling, 10 seeds",
        "returns: rare success",
        "returns: rare failure",
        "returns: noise and rare failure",
        "returns: rare time-out",
        "target out of reach: normal",
    ],
)
def test_intervals_cover_and_tests_keep_their_size(setting):
    n_samples = 50 if setting.startswith("target") else 150
    found = [TRIALS[setting](np.random.default_rng([1, sample])) for sample in range(n_samples)]
    for name in found[0]:
        rate = np.mean([outcome[name] for outcome in found])
        assert rate >= 0.9 if name.endswith("covers") else rate <= 0.09, name


@pytest.mark.parametrize("n_features", [0, 2])
def test_the_rows_held_out_do_not_depend_on_arms_or_rewards(n_features):
    rng = np.random.default_rng(0)
    log = Log.of(rng.integers(3, size=99), rng.random(99), [0.3] * 99, rng.random((99, n_features)))
    other = replace(log, actions=log.actions[::-1], rewards=1 - log.rewards)
    (held, rest), (same, _) = log.split([0.25], 0), other.split([0.25], 0)
    assert (held.tolist(), len(held), sorted([*held, *rest])) == (same.tolist(), 25, [*range(99)])


def test_no_user_is_on_both_sides_of_a_split():
    users = np.random.default_rng(0).integers(20, size=300)
    log = Log.of([0] * 300, [1] * 300, [1] * 300, clusters=[f"user {n}" for n in users])
    parts = [set(users[rows]) for rows in log.split([0.25, 0.5], 0)]
    assert (list(map(len, parts)), len(set.union(*parts))) == ([5, 5, 10], 20)


def test_a_column_of_users_widens_the_intervals_unasked(cli, tmp_path):
    users = np.arange(20).repeat(50)
    rows = {"arm": ["a"] * 1000, "reward": users % 2, "propensity": [1] * 1000, "UserId": users}
    ul.io.write_table(rows, tmp_path / "log.csv")
    ul.io.write_bandit_log(ul.io.read_bandit_log(rows), tmp_path / "again.csv")

    def interval(name, *options):
        found = cli("bandit", "evaluate", tmp_path / name, "--arm=a", "--json", *options).json
        return found["self_normalized"]["low"], found["self_normalized"]["high"]

    as_twenty, as_thousand = (stats.binomtest(n // 2, n).proportion_ci() for n in (20, 1000))
    assert interval("log.csv") == interval("again.csv") == pytest.approx(as_twenty, abs=0.04)
    assert interval("log.csv", "--cluster=none") == pytest.approx(as_thousand, abs=0.002)


def test_a_row_without_a_user_stands_alone():
    rows = {"arm": [1] * 4, "reward": [0] * 4, "propensity": [1] * 4, "who": ["", "a", "", "a"]}
    assert ul.io.read_bandit_log(rows, cluster="who").clusters.tolist() == [1, 0, 2, 0]


def test_every_row_is_as_likely_to_be_held_out():
    held = np.concatenate([spread_order(23, seed)[:6] for seed in range(4000)])
    np.testing.assert_allclose(np.bincount(held) / 4000, 6 / 23, atol=0.025)


def test_successes_get_at_least_the_exact_interval():
    returns = np.r_[np.ones(2), np.zeros(98)]
    exact = stats.binomtest(2, 100).proportion_ci()
    low, high = ul.learn.Evaluation(returns, np.ones(100)).interval
    assert (low <= exact.low, high) == (True, pytest.approx(exact.high, rel=0.01))


def test_a_target_that_is_the_most_possible_can_be_confirmed():
    trained = ul.learn.train(Lottery(lambda _: 1), "reinforce", target_return=1, steps=4, seed=0)
    assert len(trained.confirmation.returns) == 320


def drifting(rng, n):
    paths = signal.lfilter([0.44], [1, -0.9], rng.normal(size=(n, 7)), axis=0)
    return paths[:, :6], 1 * (paths[:, 0] + paths[:, 6] > 0)


def lingering(rng, n, stay=10):
    states = rng.integers(300, size=n // stay)
    return states.repeat(stay), 1 * (rng.random(len(states)) < 0.3 + 0.4 * (states % 2)).repeat(
        stay
    )


def sorted_by_action(rng, n):
    states, actions = lingering(rng, n, stay=1)
    order = np.lexsort((states, actions))
    return states[order], actions[order]


@pytest.mark.parametrize(
    ("rows", "policy"),
    [(drifting, KNeighborsClassifier(1)), (lingering, "tabular"), (sorted_by_action, "tabular")],
)
def test_a_clones_held_out_error_is_its_error_on_fresh_rows(rows, policy):
    gaps = []
    for rng in np.random.default_rng(0).spawn(30):
        clone = ul.behavior_cloning(*rows(rng, 3000), policy=policy, seed=0)
        seen, taken = rows(rng, 3000)
        fresh = np.mean(clone.policy.act_batch(seen, greedy=True) != taken)
        gaps.append(clone.held_out_error - fresh)
    assert abs(np.mean(gaps)) < 0.04
