"""Sampled gradients against exact ones, exact ones against differences, and NPG's optimum."""

import gymnasium as gym
import numpy as np
import pytest
from environments import OneState, Table
from worlds import differences

import ulterior as ul
from ulterior import learn
from ulterior.model import make_policy

FAMILIES = ["tabular", "linear", "neural"]
RNG = np.random.default_rng(0)
MOVES, REWARDS = RNG.dirichlet(np.ones(3), (3, 2)), RNG.normal(size=(3, 2))
DISCOUNT, ENDING = 0.9, 0.3
MDP = ul.MDP(MOVES, REWARDS, discount=DISCOUNT * (1 - ENDING), start=0)


def some_policy(family, observations=None, actions=None):
    spaces = observations or gym.spaces.Discrete(3), actions or gym.spaces.Discrete(2)
    policy = make_policy(*spaces, family, hidden=(4,), seed=0)
    noise = np.random.default_rng(1).normal(size=len(policy.parameters))
    return policy.with_parameters(policy.parameters + 0.5 * noise)


def value(policy):
    chances = policy.action_probabilities(np.arange(3))
    chain = np.einsum("sa,sat->st", chances, MOVES)
    return np.linalg.solve(np.eye(3) - MDP.discount * chain, (chances * REWARDS).sum(axis=1))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_exact_gradient_agrees_with_differences(family):
    policy = some_policy(family)
    gradient = differences(lambda at: value(policy.with_parameters(at)), policy.parameters, 1e-2)
    np.testing.assert_allclose(learn.exact_gradient(MDP, policy), gradient, atol=1e-4)


@pytest.mark.parametrize("family", ["tabular", "neural"])
def test_each_estimators_mean_is_the_exact_gradient(family):
    policy, env = some_policy(family), lambda: Table(MOVES, REWARDS, ENDING)
    batches = [learn.collect_episodes(env, policy, 500, seed=seed) for seed in range(41)]
    critic = learn.Critic.untrained(policy.encoder, RNG).refitted(batches.pop(), DISCOUNT, 1.0)
    exact = learn.exact_gradient(MDP, policy)
    for estimator in ("whole-return", "reward-to-go", "advantage"):
        found = [
            learn.sampled_gradient(policy, batch, estimator, discount=DISCOUNT, critic=critic)
            for batch in batches
        ]
        errors = np.std(found, axis=0, ddof=1) / np.sqrt(len(found))
        assert (np.abs(np.mean(found, axis=0) - exact) <= 4 * errors + 1e-9).all()
        assert errors.max() < 0.05 * np.abs(exact).max()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("continuous", [False, True])
def test_the_fisher_product_agrees_with_the_explicit_matrix(family, continuous):
    actions = gym.spaces.Box(-np.inf, np.inf, (1,)) if continuous else gym.spaces.Discrete(2)
    policy, weights = some_policy(family, actions=actions), np.array([0.5, 0.3, 0.2])
    choices, width = (np.linspace(-40, 40, 8001)[:, None], 0.01) if continuous else ([0, 1], 1)
    matrix = 0
    for state, weight in enumerate(weights):

        def logs(at, state=state):
            return policy.with_parameters(at).log_likelihood([state] * len(choices), choices)

        scores = differences(logs, policy.parameters, 1e-3 if family == "neural" else 1e-5)
        matrix += weight * width * (scores * np.exp(logs(policy.parameters))) @ scores.T
    product = learn.fisher_product(policy, policy.inputs(np.arange(3)), weights)
    found = [product(axis) for axis in np.eye(len(policy.parameters))]
    np.testing.assert_allclose(found, matrix, atol=1e-3 * np.abs(matrix).max())


@pytest.mark.parametrize("seed", range(3))
def test_exact_softmax_npg_reaches_the_global_optimum(seed):
    rng = np.random.default_rng(seed)
    mdp = ul.MDP(rng.dirichlet(np.full(12, 0.2), (12, 3)), rng.random((12, 3)), discount=0.95)
    found = learn.train_exactly(mdp)
    gaps = ul.solve(mdp, 1e-10).values - ul.evaluate_policy(mdp, found.policy).values
    assert gaps.max() <= found.error_bound + 1e-9 < 1e-6
    assert (np.diff(found.curve) > -1e-12).all()


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic", "npg"])
def test_actions_that_start_at_minus_one_are_learned(algorithm):
    found = learn.train(lambda: OneState((1.0, 0.0, 0.5)), algorithm, steps=20_000, seed=0)
    assert found.policy.act(7, greedy=True) == -1
    assert {found.learner.act(7, seed=seed) for seed in range(20)} <= {-1, 0, 1}


def test_the_critic_looks_past_a_time_limit():
    found = learn.train(OneState, "actor-critic", steps=10_000, discount=0.9, seed=0)
    assert found.critic.values([7])[0] == pytest.approx(10, abs=1e-3)


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic", "npg"])
def test_nothing_to_learn_and_a_saturated_softmax_give_no_nan(algorithm):
    assert np.isfinite(
        learn.train(OneState, algorithm, steps=3000, seed=0).learner.parameters
    ).all()
    flat = learn.train(lambda: OneState((0.0, 0.0, 0.0)), algorithm, steps=3000, seed=0).learner
    np.testing.assert_allclose(flat.action_probabilities([7]), 1 / 3)
    stuck = make_policy(gym.spaces.Discrete(3), gym.spaces.Discrete(2), "tabular")
    stuck = stuck.with_parameters(np.tile([2000.0, -2000.0], 3))
    found = learn.train(
        lambda: Table(MOVES, REWARDS, ENDING), algorithm, policy=stuck, steps=500, seed=0
    )
    assert np.isfinite(found.learner.parameters).all()


@pytest.mark.parametrize("estimator", ["whole-return", "reward-to-go"])
def test_a_batch_of_one_step_gives_the_plain_score(estimator):
    policy = some_policy("tabular")
    one = learn.collect_episodes(Table(MOVES, REWARDS, 1.0), policy, 1, seed=0)
    score = differences(
        lambda at: policy.with_parameters(at).log_likelihood([0], one.actions)[0], policy.parameters
    )
    found = learn.sampled_gradient(policy, one, estimator)
    np.testing.assert_allclose(found, score * one.rewards[0], atol=1e-8)
