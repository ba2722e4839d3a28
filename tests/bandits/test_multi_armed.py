"""Each rule against a direct reading of its formula."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

import ulterior as ul
from ulterior.bandits import KLUCB, UCB, ExploreThenCommit, ThompsonSampling


def assert_follows(bandit, index, means, rounds, low=0.0, high=1.0):
    """Each choice maximises index(mean, pulls, t), and an untried arm comes first."""
    rng = np.random.default_rng(0)
    pulls, totals = np.zeros(len(means)), np.zeros(len(means))
    for t in range(rounds):
        scores = [index(s / n, n, t) if n else math.inf for s, n in zip(totals, pulls, strict=True)]
        arm = bandit.choose()
        assert scores[arm] >= max(scores) - 1e-9, f"round {t}"
        reward = rng.binomial(3, means[arm]) / 3
        bandit.update(arm, low + (high - low) * reward)
        pulls[arm] += 1
        totals[arm] += reward


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8), st.floats(0.001, 0.5))
def test_ucb_choices_follow_the_formula(means, delta):
    level = math.log(len(means) * 400 / delta)
    bandit = ul.UCB(len(means), horizon=400, delta=delta, seed=0)
    assert_follows(bandit, lambda mean, n, t: mean + math.sqrt(level / n), means, 400)


def test_ucb_without_a_horizon_uses_the_round_and_scales_the_rewards():
    def index(mean, n, t):
        return mean + math.sqrt(math.log(3 * (t + 1) / 0.05) / n)

    assert_follows(UCB(3, reward_range=(-40, 60), seed=0), index, [0.2, 0.5, 0.6], 3000, -40, 60)


@pytest.mark.parametrize("means", [[0.0, 0.02, 0.05], [0.4, 0.5, 0.5, 0.6], [0.9, 0.99, 1.0]])
def test_kl_ucb_choices_follow_the_formula(means):
    def index(mean, n, t):
        def excess(q):
            return n * (special.rel_entr(mean, q) + special.rel_entr(1 - mean, 1 - q)) - math.log(t)

        return (
            1.0
            if mean > 1 - 1e-9 or excess(1 - 1e-13) < 0
            else optimize.brentq(excess, mean, 1 - 1e-13)
        )

    assert_follows(KLUCB(len(means), seed=0), index, means, 600)


def test_explore_then_commit_tries_each_arm_n_times_and_never_wavers():
    bandit, rewards = ExploreThenCommit(list("abc"), n_explore=4, seed=0), {"a": 0.2, "b": 0.7}
    explored = []
    for _ in range(12):
        explored.append(arm := bandit.choose())
        bandit.update(arm, rewards.get(arm, 0.6))
    assert sorted(explored) == sorted("abc" * 4)
    for _ in range(100):
        assert bandit.choose() == "b"
        bandit.update("b", 0.0)


def test_explore_then_commit_chooses_n_from_the_horizon_and_the_arms():
    expected = (10_000 * math.sqrt(math.log(5 / 0.05)) / 10) ** (2 / 3)
    assert ExploreThenCommit(5, horizon=10_000).n_explore == round(expected)
    assert ExploreThenCommit(50, horizon=10).n_explore == 1
    with pytest.raises(ul.InputError, match="horizon= or n_explore="):
        ExploreThenCommit(5)


def thompson_after(records):
    bandit = ThompsonSampling(len(records), seed=0)
    for arm, (wins, losses) in enumerate(records):
        bandit.update_many([arm] * (wins + losses), [1] * wins + [0] * losses)
    return bandit


@pytest.mark.parametrize(
    "records", [[(0, 0), (1, 0)], [(3, 5), (40, 50), (0, 2)], [(20, 5000), (0, 60), (9, 2000)]]
)
def test_thompson_draws_and_propensities_match_the_posterior(records):
    posteriors = [stats.beta(1 + wins, 1 + losses) for wins, losses in records]
    grid = np.linspace(0, 1, 100_001)
    below = np.array([posterior.cdf(grid) for posterior in posteriors])
    chances = np.array(
        [
            integrate.simpson(posterior.pdf(grid) * np.delete(below, arm, 0).prod(axis=0), x=grid)
            for arm, posterior in enumerate(posteriors)
        ]
    )
    _, arms, propensities = np.array(thompson_after(records).decide_many(5000)).T
    np.testing.assert_allclose(propensities, chances[arms.astype(int)], rtol=1e-3)
    counts = np.bincount(arms.astype(int))
    assert stats.chisquare(counts, 5000 * chances / chances.sum()).pvalue > 0.001
