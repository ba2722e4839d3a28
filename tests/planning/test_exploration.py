"""UCBVI, and the lock that needs it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import ulterior as ul
from ulterior.core.errors import InputError
from ulterior.learn import CombinationLock, ucbvi


def play(env, policy):
    (state, _), total = env.reset(), 0.0
    for step in range(policy.horizon):
        state, reward, terminated, truncated, _ = env.step(policy.act(state, step=step))
        total += reward
        if terminated or truncated:
            break
    return total


@pytest.mark.parametrize("seed", range(5))
def test_the_final_policy_opens_a_lock_of_twenty(seed):
    lock = CombinationLock(20, 4, seed=seed)
    found = ucbvi(lock, 20_000, seed=seed)
    assert play(lock, found.policy) == 1
    assert found.returns[-1000:].mean() > 0.5


@pytest.mark.parametrize("length", [1, 3, 20])
def test_a_random_policy_needs_exponentially_many_episodes(length):
    mdp = ul.from_gymnasium(CombinationLock(length, 4, seed=0), horizon=length)
    chance = ul.evaluate_policy(mdp, np.full((length + 1, 4), 0.25)).values[0]
    assert chance == pytest.approx(4.0**-length, rel=1e-12, abs=0)


def test_the_lock_keeps_the_gymnasium_contract():
    lock = CombinationLock(4, 3, seed=0)
    lock.spec = None  # The checker would make it again from the registry.
    check_env(lock, skip_render_check=True)


def test_random_moves_are_learned_too():
    env = gym.make("FrozenLake-v1", max_episode_steps=30)
    found, mdp = ucbvi(env, 3000, seed=0), ul.from_gymnasium(env, horizon=30)
    assert ul.evaluate_policy(mdp, found.policy).values[0] > 0.8 * ul.solve(mdp).values[0]


def test_costs_are_learned_too():
    found = ucbvi("CliffWalking-v1", 1000, horizon=20, seed=0)
    assert play(gym.make("CliffWalking-v1"), found.policy) == -13


def test_spaces_may_start_anywhere():
    env = gym.wrappers.TransformAction(
        CombinationLock(3, 3, seed=0), lambda action: action + 1, gym.spaces.Discrete(3, start=-1)
    )
    env = gym.wrappers.TransformObservation(env, lambda s: s + 10, gym.spaces.Discrete(4, start=10))
    assert play(env, ucbvi(env, 200, seed=0).policy) == 1


def test_the_same_seed_gives_the_same_run_and_it_survives_saving(tmp_path):
    first, second = (ucbvi("FrozenLake-v1", 50, seed=3) for _ in range(2))
    first.save(tmp_path / "run.ult")
    loaded = ul.load(tmp_path / "run.ult")
    np.testing.assert_array_equal(loaded.visits, second.visits)
    np.testing.assert_array_equal(loaded.policy.chosen, second.policy.chosen)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "Discrete observations"),
        ("CliffWalking-v1", {}, "give horizon="),
        ("FrozenLake-v1", {"horizon": 101}, "stops after 100"),
        ("FrozenLak-v1", {}, "FrozenLake"),
    ],
)
def test_bad_input(env, options, message):
    with pytest.raises(InputError, match=message):
        ucbvi(env, 1, **options)
