"""What training does while every episode earns the same."""

import numpy as np
import pytest
from environments import OneState

from ulterior import learn


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic", "npg"])
@pytest.mark.parametrize("reward", [1.0, -0.3, 1e6])
def test_a_constant_reward_moves_no_probability(algorithm, reward):
    trained = learn.train(lambda: OneState([reward] * 3), algorithm, steps=3000, seed=0)
    np.testing.assert_allclose(trained.learner.action_probabilities([7]), 1 / 3)


def test_a_constant_cost_still_leads_to_states_not_yet_seen():
    """Every step of MountainCar costs 1, and acting at random does not reach the goal."""
    trained = [learn.train("MountainCar-v0", steps=12_000, seed=seed) for seed in range(4)]
    assert all(run.curve.returns[0] == -200 for run in trained)
    assert sum(run.curve.returns.max() > -200 for run in trained) >= 2
    rng = np.random.default_rng(0)
    assert learn.evaluate("MountainCar-v0", lambda _: rng.integers(3), 240, seed=0).mean == -200
