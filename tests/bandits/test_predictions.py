"""Each arm's predicted reward, against the regressions that define it."""

import copy

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeClassifier

import ulterior as ul
from ulterior.bandits import ContextualExploreThenCommit, EpsilonGreedy, LinUCB

ARMS, RANGE = ["tea", "cake"], {"reward_range": (-10, 30), "seed": 0}
KINDS = {
    "linucb": lambda: LinUCB(ARMS, alpha=20, **RANGE),
    "greedy": lambda: EpsilonGreedy(ARMS, epsilon=0.8, **RANGE),
    "regressor": lambda: EpsilonGreedy(ARMS, epsilon=0.8, oracle=LinearRegression(), **RANGE),
    "classifier": lambda: EpsilonGreedy(
        ARMS, epsilon=0.8, oracle=DecisionTreeClassifier(), **RANGE
    ),
    "commit": lambda: ContextualExploreThenCommit(ARMS, n_explore=1000, **RANGE),
}


def play(bandit, seed, count=400):
    """Tea pays 10 + 8x, and cake 5 − 4x."""
    contexts = np.random.default_rng(seed).uniform(-1, 1, count)
    arms = bandit.choose_many({"x": contexts})
    rewards = np.where(np.array(arms) == "tea", 10 + 8 * contexts, 5 - 4 * contexts)
    bandit.update_many(arms, rewards, {"x": contexts})
    return arms


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_are_the_rewards_and_change_no_decision(kind):
    bandit = KINDS[kind]()
    assert np.isnan(list(bandit.predict({"x": 0.5}).values())).all()
    play(bandit, 0)
    unasked = copy.deepcopy(bandit)
    assert bandit.predict({"x": 0.5, "other": 9}) == pytest.approx({"tea": 14, "cake": 3}, abs=0.15)
    assert bandit.predict_many([[0], [1]])["cake"] == pytest.approx([5, 1], abs=0.25)
    for seed in range(1, 6):
        assert play(bandit, seed, 25) == play(unasked, seed, 25)
        bandit.predict([0.0])


def test_linucb_predicts_by_its_ridge_regression_for_the_arms_in_play(tmp_path):
    rng = np.random.default_rng(0)
    contexts, rewards, bandit = rng.normal(size=(9, 2)), rng.random(9), LinUCB(3, ridge=2)
    bandit.update_many([0] * 9, rewards, contexts)
    bandit.retire_arm(1)
    bandit.save(tmp_path / "bandit")
    design = np.column_stack([contexts, np.ones(9)])
    slopes = np.linalg.solve(design.T @ design + 2 * np.eye(3), design.T @ (rewards - 0.5))
    found = ul.load(tmp_path / "bandit").predict_many(contexts)
    assert (list(found), np.isnan(found[2]).all()) == ([0, 2], True)
    np.testing.assert_allclose(found[0], 0.5 + design @ slopes)
    with pytest.raises(ul.InputError, match="shape"):
        bandit.predict([1.0])
