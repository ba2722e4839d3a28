"""Matching an expert's visits to states, with the actions unseen."""

import numpy as np
import pandas as pd
import pytest
from timed_worlds import WORLDS

import ulterior as ul
from ulterior.plan import equations

TRUE, STATES = np.array([1.0, -0.5, -2.0]), list("abcdef")


def expert(discount, horizon, terminal=None):
    """Return an MDP, its features, and the expert's chance of each state at each step."""
    rng = np.random.default_rng(1)
    features = rng.normal(size=(6, 3))
    features[:, 2] = 2 + rng.random(6)
    moves, start = rng.dirichlet(np.full(6, 0.5), (6, 3)), np.array([0.5, 0.3, 0.2, 0, 0, 0])
    timing = {"discount": discount, "horizon": horizon, "terminal": terminal}
    mdp = ul.MDP(moves, features @ TRUE, **timing, start=start, states=STATES)
    arrays = equations.arrays_of(mdp)
    policies = equations.soft_value_iteration(arrays, horizon or 600)[1]
    return mdp, features, equations.visits_by_step(arrays, policies).sum(axis=2)


def summed(mdp, visits):
    return mdp.discount ** np.arange(len(visits)) @ visits


@pytest.mark.parametrize(
    "setting",
    [
        (1, 8),
        (0.9, 8),
        (0.9, None),
        (1, 8, ["f"]),
        (0.9, 8, ["f"]),
        (0.9, None, ["f"]),
        (1, None, ["f"]),
    ],
    ids=str,
)
def test_the_weights_are_recovered(setting):
    mdp, features, visits = expert(*setting)
    scale = 1 if mdp.horizon and mdp.can_end else 70
    fit = ul.maxent_irl(mdp, features, ul.Occupancy(scale * summed(mdp, visits)))
    np.testing.assert_allclose(fit.weights, TRUE, atol=1e-5)
    assert fit.estimator == "matching"
    assert np.isnan(fit.log_likelihood)
    if mdp.horizon:  # The first step gives the start and the scale.
        by_step = ul.maxent_irl(mdp.replace(start=None), features, ul.Occupancy(70 * visits))
        np.testing.assert_allclose(by_step.weights, TRUE, atol=1e-5)


def test_the_gradient_solver_takes_the_steps_of_the_equations():
    mdp, features, visits = expert(1, 8)
    by_pair, spread = np.repeat(features[:, None], 3, 1), np.outer(visits.sum(0), [1, 0, 0])
    steps = equations.maxent_irl(equations.arrays_of(mdp), by_pair, spread, 8, 0.01, 5)
    options = {"solver": "gradient", "step_size": 0.01, "max_iterations": 5}
    with pytest.warns(ul.ConvergenceWarning):
        fit = ul.maxent_irl(mdp, by_pair, visits.sum(axis=0), **options)
    np.testing.assert_allclose(fit.iterates[:5], [weights for weights, _ in steps], atol=1e-12)


@pytest.mark.parametrize("world", WORLDS, ids=lambda world: "+".join(world.parts))
def test_a_model_that_varies_with_the_step(world):
    features = world.features[:, :, :1]
    mdp = world.mdp.replace(rewards=np.where(world.closed, -np.inf, features @ TRUE))
    visits = ul.occupancy(mdp, ul.soft_value_iteration(mdp).policy, "per-step").sum(axis=2)
    np.testing.assert_allclose(ul.maxent_irl(mdp, features, visits).weights, TRUE, atol=1e-5)
    if "features" not in world.parts:
        fit = ul.maxent_irl(mdp, features[0, :, 0], summed(mdp, visits))
        np.testing.assert_allclose(fit.weights, TRUE, atol=1e-5)
        return
    with pytest.raises(ul.InputError, match="at each step"):
        ul.maxent_irl(mdp, features, summed(mdp, visits))
    with pytest.raises(ul.InputError, match="'x0' depends on the action"):
        ul.maxent_irl(mdp, world.features[..., 1:], visits)


def test_labels_are_matched_and_the_fit_is_saved(tmp_path):
    mdp, features, visits = expert(0.9, None)
    series = pd.Series(summed(mdp, visits), STATES)[::-1]
    for given in series, series.to_dict(), series.rename_axis("state").reset_index(name="visits"):
        ul.maxent_irl(mdp, features, ul.Occupancy(given)).save(tmp_path / "fit")
        np.testing.assert_allclose(ul.load(tmp_path / "fit").refit().weights, TRUE, atol=1e-5)


def test_what_visits_cannot_show_is_refused():
    mdp, features, visits = expert(1, 8, ["f"])
    total = visits.sum(axis=0)
    effort = {"x": features[:, 0], "effort": np.outer(~mdp.terminal, [0, 0, 1])}
    for arguments, options, message in (
        ((mdp, effort, total), {}, "'effort' depends on the action, as in state 'a', action 2"),
        ((mdp, features, total), {"estimator": "likelihood"}, "show no choices"),
        ((mdp.replace(start=None), features, total), {}, "where episodes start"),
        ((mdp, features, total / total.sum()), {}, "not those of one episode"),
        ((mdp, features, 100 * total), {}, "not those of one episode"),
        ((mdp, features, visits[1:]), {}, r"or \(6,\) for visits to states"),
    ):
        with pytest.raises(ul.InputError, match=message):
            ul.maxent_irl(*arguments, **options)


def test_visits_that_were_counted_in_another_way_are_refused():
    mdp, features, visits = expert(0.9, 8, ["f"])
    absorbed, unended = visits.copy(), visits * ~mdp.terminal
    absorbed[:, -1] = visits[:, -1].cumsum()
    discounted = visits * 0.9 ** np.arange(8)[:, None]
    for wrong in absorbed, unended, discounted, visits / visits.sum(axis=1, keepdims=True):
        with pytest.raises(ul.InputError, match="which no policy gives"):
            ul.maxent_irl(mdp, features, wrong)
    for horizon in 8, None:
        mdp, features, visits = expert(0.9, horizon, ["f"])
        with pytest.raises(ul.InputError, match="no visits to a terminal state"):
            ul.maxent_irl(mdp, features, summed(mdp, visits) * ~mdp.terminal)
    mdp, features, visits = expert(0.9, 8)
    for wrong in visits.sum(axis=0), (500 * visits).round().sum(axis=0):
        with pytest.raises(ul.InputError, match="plain counts"):
            ul.maxent_irl(mdp, features, wrong)


def test_an_occupancy_must_be_one_episode_s_where_it_cannot_show_their_length():
    lake = ul.from_gymnasium("FrozenLake-v1", horizon=6)
    features = {"row": np.arange(16) // 4, "column": np.arange(16) % 4}
    true = lake.replace(rewards=features["row"] - 0.5 * features["column"])
    average = ul.occupancy(lake, ul.soft_value_iteration(true).policy, "average")
    assert ul.maxent_irl(lake, features, 6 * average).weights == pytest.approx([1, -0.5])
    for wrong in average, 600 * average:
        with pytest.raises(ul.InputError, match="not those of one episode"):
            ul.maxent_irl(lake, features, wrong)


def test_sampled_and_rounded_visits_by_step_are_taken():
    mdp, features, visits = expert(0.9, 8, ["f"])
    log, counts = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, 200_000, seed=0), 0 * visits
    deciding = ~mdp.terminal[log.states]
    np.add.at(counts, (log.steps[deciding], log.states[deciding]), 1)
    counts[1:, -1] = counts.sum(axis=1)[:-1] - counts.sum(axis=1)[1:]
    for given in counts, visits.round(3):
        np.testing.assert_allclose(ul.maxent_irl(mdp, features, given).weights, TRUE, atol=0.25)


def test_a_square_of_visits_by_step_is_not_taken_for_states_and_actions():
    rng = np.random.default_rng(0)
    features, moves = rng.normal(size=(3, 2)), rng.dirichlet(np.ones(3), (3, 3))
    mdp = ul.MDP(moves, features @ TRUE[:2], horizon=3, start=[0.6, 0.3, 0.1])
    whole = ul.occupancy(mdp, ul.soft_value_iteration(mdp).policy, "per-step")
    with pytest.raises(ul.InputError, match=r"Give the visits as \(3, 3, 1\)"):
        ul.maxent_irl(mdp, features, whole.sum(axis=2))
    for given in whole.sum(axis=2, keepdims=True), whole.sum(axis=0):
        np.testing.assert_allclose(ul.maxent_irl(mdp, features, given).weights, TRUE[:2], atol=1e-5)


def test_a_terminal_state_that_is_reached_only_at_the_horizon_needs_no_visits():
    moves = np.zeros((4, 2, 4))
    moves[0, [0, 1], [1, 2]] = moves[1:, :, 3] = 1
    mdp = ul.MDP(moves, horizon=2, terminal=[3], start=[1, 0, 0, 0])
    fit = ul.maxent_irl(mdp, {"left": [0, 1, 0, 0]}, ul.Occupancy([1, 0.75, 0.25, 0]))
    np.testing.assert_allclose(fit.weights, np.log(3), atol=1e-6)
