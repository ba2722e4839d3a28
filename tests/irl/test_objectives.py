"""Each estimator's value, gradient, Hessian and scores, against the definitions."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from worlds import differences, log_policies, mdp_of, small_worlds, trajectories

import ulterior as ul
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import RewardObjective, WeightObjective

ANY_WORLD = small_worlds(horizons=[1, 3, 5, None])


def sample(world, cut):
    """Features, weights and episodes; if `cut`, these lose their ends and their last outcomes."""
    mdp, rng = mdp_of(world), np.random.default_rng(0)
    features = rng.normal(size=(mdp.n_states, mdp.n_actions, 3))
    features[mdp.terminal] = features[mdp.terminal, :1]
    policy = ul.soft_value_iteration(mdp).policy
    shown = ul.simulate(mdp, policy, 12, steps=mdp.horizon or 6, seed=1)
    if cut:
        spans = [slice(*sorted(rng.choice(len(e.states) + 1, 2, replace=False))) for e in shown]
        shown = ul.Demonstrations(
            [episode.states[span] for episode, span in zip(shown, spans, strict=True)],
            [episode.actions[span] for episode, span in zip(shown, spans, strict=True)],
            first_step=[span.start for span in spans],
        )
    assume(not mdp.terminal[shown.states].all())
    return mdp, features, rng.normal(size=3), shown


def objective_of(mdp, features, shown, estimator):
    rewards = RewardObjective(decisions := Decisions.of(mdp, shown), estimator)
    return WeightObjective(rewards, ul.Features.of(features, mdp.pairs), decisions.units())


@given(ANY_WORLD, st.booleans())
def test_the_likelihood_is_the_sum_of_log_probabilities(world, cut):
    mdp, features, weights, shown = sample(world, cut)
    logs = log_policies(world, features @ weights)
    expected = logs[shown.steps * bool(mdp.horizon), shown.states, shown.actions].sum()
    value = objective_of(mdp, features, shown, "likelihood").at(weights).value
    assert value == pytest.approx(expected, abs=1e-9)


@given(small_worlds())
def test_the_likelihoods_of_all_trajectories_sum_to_one(world):
    _, rewards, *_ = world
    mdp, total = mdp_of(world), 0.0
    available = np.broadcast_to(np.isfinite(rewards), (mdp.horizon, *rewards.shape))
    first = mdp.n_states - 1
    paths = list(trajectories(world, available, first))
    assume(len(paths) < 300)
    for luck, steps in paths:
        states, actions = [[s for _, s, _ in steps]], [[a or 0 for *_, a in steps]]
        decisions = Decisions.of(mdp, ul.Demonstrations(states, actions))
        total += luck * np.exp(RewardObjective(decisions).at(mdp.pair_rewards).value)
    assert total == pytest.approx(1)


@given(small_worlds())
def test_the_matching_gradient_is_the_gap_in_feature_counts(world):
    mdp, features, weights, shown = sample(world, cut=False)
    policy = np.exp(log_policies(world, features @ weights))
    expert = mdp.discount**shown.steps @ features[shown.states, shown.actions]
    learner = sum(
        chance * mdp.discount**time * features[state, action or 0]
        for episode in shown
        for chance, steps in trajectories(world, policy, episode.states[0])
        for time, state, action in steps
    )
    gradient = objective_of(mdp, features, shown, "matching").at(weights).gradient
    np.testing.assert_allclose(gradient, expert - learner, atol=1e-10)


@pytest.mark.parametrize("estimator", ["likelihood", "matching"])
@given(ANY_WORLD, st.booleans())
def test_gradient_and_hessian_agree_with_finite_differences(estimator, world, cut):
    mdp, features, weights, shown = sample(world, cut)
    objective = objective_of(mdp, features, shown, estimator)
    slopes = differences(lambda at: objective.at(at).value, weights)
    bends = differences(lambda at: objective.at(at).gradient, weights)
    np.testing.assert_allclose(objective.at(weights).gradient, slopes, atol=1e-6)
    np.testing.assert_allclose(objective.at(weights).information().matrix, -bends, atol=1e-6)
    assert np.linalg.eigvalsh(objective.at(weights).curvature().matrix).min() > -1e-10


@pytest.mark.parametrize("estimator", ["likelihood", "matching"])
@given(ANY_WORLD)
def test_each_episodes_score_is_the_gradient_of_that_episode_alone(estimator, world):
    mdp, features, weights, shown = sample(world, cut=False)
    objective = objective_of(mdp, features, shown, estimator)
    alone = [
        objective_of(mdp, features, shown.select([index]), estimator).at(weights).gradient
        for index, episode in enumerate(shown)
        if not mdp.terminal[episode.states[0]]
    ]
    np.testing.assert_allclose(objective.at(weights).scores().rows, alone, atol=1e-9)


@given(small_worlds(horizons=[None]))
def test_the_scores_of_unordered_draws_add_up_to_the_gradient(world):
    mdp, features, weights, shown = sample(world, cut=False)
    draws = ul.Demonstrations.unordered(shown.states, shown.actions)
    objective = objective_of(mdp, features, draws, "matching")
    gradient = objective.at(weights).gradient
    np.testing.assert_allclose(objective.at(weights).scores().rows.sum(axis=0), gradient, atol=1e-9)


@pytest.mark.parametrize("estimator", ["likelihood", "matching"])
@given(ANY_WORLD)
def test_a_point_answers_for_its_own_weights_whatever_was_evaluated_since(estimator, world):
    mdp, features, weights, shown = sample(world, cut=False)
    shared, alone = (objective_of(mdp, features, shown, estimator) for _ in range(2))
    point, expected = shared.at(weights), alone.at(weights)
    for question in ("curvature", "information", "scores"):
        shared.at(-3 * weights).information()
        found = getattr(point, question)()[0]
        np.testing.assert_allclose(found, getattr(expected, question)()[0], atol=1e-9)
