"""Pairs that a log never takes, and ends of episodes that it does not show."""

import numpy as np
import pandas as pd
import pytest
from worlds import expert, grid

import ulterior as ul
from benchmarks.coverage import steps
from benchmarks.coverage.__main__ import outcomes


def walled(episodes):
    """A grid on which a move into a wall is not on offer."""
    moves, features = grid(3, slip=0), np.zeros((9, 4, 2))
    walls = np.argwhere(moves[np.arange(9), :, np.arange(9)] == 1)
    moves[tuple(walls.T)] = 0
    features[8, :, 0] = features[:, 0, 1] = 1
    mdp = ul.MDP(moves, discount=0.8)
    policy = ul.soft_value_iteration(mdp.replace(rewards=features @ [1.0, -0.5])).policy
    return mdp, features, ul.simulate(mdp, policy, episodes, steps=20, seed=0), walls.tolist()


def test_absences_that_are_no_chance_are_accepted_or_can_be_declared():
    mdp, features, log, walls = walled(200)
    right = ul.maxent_irl(mdp, features, log)
    for how in ({"unseen_unavailable": True}, {"unavailable": walls}):
        fit = ul.maxent_irl(ul.count_mdp(log, discount=0.8, **how), features, log)
        np.testing.assert_allclose(fit.weights, right.weights)
    with pytest.raises(ul.InputError, match="never takes 1 pair"):
        ul.count_mdp(log, discount=0.8, unavailable=walls[1:])
    with pytest.raises(ul.InputError, match="declared unavailable, but the log takes it"):
        ul.count_mdp(log, discount=0.8, unavailable=[*walls, (4, 0)])


def rare_action(seed):
    rng = np.random.default_rng(seed)
    features = np.dstack([np.tile([0.0, 1.0], (60, 1)), np.outer(rng.normal(size=60), [0, 1])])
    mdp = ul.MDP(np.eye(60)[np.tile(np.roll(np.arange(60), 1)[:, None], 2)], discount=0.5)
    return mdp, features, ul.simulate(mdp, expert(mdp, features, [-4, 0.5]), 50, steps=60, seed=rng)


@pytest.mark.parametrize("seed", range(5))
def test_absences_by_chance_are_refused(seed):
    _, features, log = rare_action(seed)
    counted = ul.count_mdp(log, discount=0.5, unseen_unavailable=True)
    for options in ({}, {"errors": "none"}, {"estimator": "matching"}):
        with pytest.raises(ul.InputError, match="missing by chance"):
            ul.maxent_irl(counted, features, log, **options)


def test_fits_with_different_choices_on_offer_are_not_compared():
    mdp, features, log = rare_action(0)
    never = [(s, 1) for s in range(60) if not ((log.states == s) & (log.actions == 1)).any()]
    fewer = ul.count_mdp(log, discount=0.5, unavailable=never)
    fits = [ul.maxent_irl(each, features, log) for each in (mdp, fewer)]
    with pytest.raises(ul.InputError, match="different choices on offer"):
        ul.analyse.compare(fits)


@pytest.fixture(scope="module")
def ended():
    return steps.ended_log(np.random.default_rng(0), 3000)


def test_a_log_whose_choices_end_its_episodes_must_say_so(ended, tmp_path, cli):
    features = steps.hazardous()[1]
    table = {"episode": ended.episode_of, "state": ended.states, "action": ended.actions}
    pd.DataFrame(table).to_csv(tmp_path / "steps.csv", index=False)
    named = {"state": np.arange(8) // 2, "action": np.arange(8) % 2}
    named |= dict(zip(("x", "risky"), features.reshape(8, 2).T, strict=True))
    pd.DataFrame(named).to_csv(tmp_path / "features.csv", index=False)
    command = "fit", tmp_path / "steps.csv", "--features", tmp_path / "features.csv"
    command += "--discount", 0.95, "--json"
    asked = cli(*command)
    assert asked.code == 1
    assert "--episodes ended" in " ".join(asked.err.split())
    for low, high in cli(*command, "--episodes", "ended").json["intervals"].values():
        assert 0.7 < low < 1 < high < 1.3
    assert cli(*command, "--episodes", "cut").json["weights"]["risky"] < 0


def test_given_transitions_must_let_such_episodes_end(ended):
    mdp, features, _ = steps.hazardous()
    moves = mdp.pair_transitions.toarray()[:8, :4].reshape(4, 2, 4)
    endless = ul.MDP(moves / moves.sum(axis=2, keepdims=True), discount=0.95)
    with pytest.raises(ul.InputError, match="seem to decide where episodes stop"):
        ul.maxent_irl(endless, features, ended)
    with pytest.raises(ul.InputError, match="no way to end"):
        ul.maxent_irl(endless, features, ended.replace(episodes="ended"))
    fit = ul.maxent_irl(mdp, np.vstack([features, np.zeros((1, 2, 2))]), ended)
    assert (np.abs(fit.weights - 1) < 3 * fit.std_errors).all()


def test_a_stop_at_one_state_is_noticed():
    mdp = ul.MDP(grid(3), discount=0.9, start=0)
    walks = ul.simulate(mdp, np.full((9, 4), 0.25), 200, steps=200, seed=0)
    until_goal = [(s[: (s == 8).argmax() + 1], a[: (s == 8).argmax() + 1]) for s, a in walks]
    with pytest.raises(ul.InputError, match="stop after state 8"):
        ul.maxent_irl(mdp, np.eye(9)[:, 8:], ul.Demonstrations(*zip(*until_goal, strict=True)))


def test_episodes_that_are_cut_at_random_or_by_cohort_are_not_questioned():
    [asked] = outcomes(steps.TRIALS["given, episodes cut at random"], 60).values()
    assert not any(asked)
    mdp = ul.MDP(grid(5), discount=0.9)
    cohorts = [
        episode
        for start, length in [(0, 4), (24, 9), (12, 20)]
        for episode in ul.simulate(
            mdp.replace(start=start), np.full((25, 4), 0.25), 500, steps=length, seed=start
        )
    ]
    assert ul.maxent_irl(
        mdp, np.eye(25)[:, :2], ul.Demonstrations(*zip(*cohorts, strict=True))
    ).converged


def test_a_small_log_of_ended_episodes_can_be_resampled():
    log = steps.ended_log(np.random.default_rng(0), 200, episodes="ended")
    fit = ul.maxent_irl(ul.count_mdp(log, discount=0.95), steps.hazardous()[1], log)
    np.testing.assert_allclose(ul.analyse.bootstrap(fit, 60).std_errors, fit.std_errors, rtol=0.4)
    assert ul.analyse.check(fit).bits > -1


def test_a_modest_effect_of_the_choice_on_stopping_is_noticed():
    rng, mdp = np.random.default_rng(0), ul.MDP([[[1.0], [1.0]]], discount=0.9)
    for _ in range(10):
        actions = rng.integers(2, size=(1000, 200))
        lengths = 1 + (rng.random(actions.shape) < np.where(actions, 0.12, 0.08)).argmax(axis=1)
        taken = [row[:length] for row, length in zip(actions, lengths, strict=True)]
        with pytest.raises(ul.InputError, match="stop after action 1"):
            ul.maxent_irl(mdp, [[[0], [1]]], ul.Demonstrations([0 * each for each in taken], taken))


def test_ends_are_not_counted_where_the_steps_that_went_on_are_hidden(ended):
    gaps = np.random.default_rng(0).random(ended.n_steps) < 0.3
    holed = ended.replace(next_states=np.where(gaps, -1, ended.next_states), episodes="ended")
    draws = ul.Demonstrations.unordered(ended.states, ended.actions, episodes="ended")
    for log in (holed, draws):
        with pytest.raises(ul.InputError, match="chance of ending cannot be counted"):
            ul.count_mdp(log, discount=0.95)
