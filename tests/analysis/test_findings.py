"""A finding answers its user's question, with figures that are worked out here by hand."""

import numpy as np

import ulterior as ul


def test_a_plan_says_what_the_start_is_worth():
    cycle = ul.MDP([[[0, 1]], [[1, 0]]], [[3], [0]], discount=0.5)
    assert ul.solve(cycle, tol=1e-9).finding().startswith("The values run from 2 to 4.")
    started = cycle.replace(start=[0.25, 0.75])
    assert ul.solve(started, tol=1e-9).finding().startswith("The value at the start is 2.5.")


def test_a_models_error_has_its_direction():
    true = ul.MDP([[[0.5, 0.5]], [[0, 1]]], [1, 0], discount=0.5)
    model = ul.MDP([[[1, 0]], [[0, 1]]], [1, 0], discount=0.5)
    for pair, way in [((true, model), "overstates"), ((model, true), "understates")]:
        found = ul.learn.simulation_lemma(*pair, [0, 0], start=0).finding()
        assert found.startswith(f"The model {way} the policy's value by 0.6667.")


def test_a_bandit_names_its_best_arm():
    bandit = ul.UCB(["red", "green", "blue"], seed=0)
    assert bandit.finding() == "No reward has arrived yet."
    for arm, reward in [("red", 0.25), ("green", 1), ("green", 0.5)]:
        bandit.update(arm, reward)
    assert "arm green has the highest mean reward: 0.75, from 2 rewards" in bandit.finding()


def test_a_simulation_names_the_bandit_with_least_regret():
    rivals = {"blind": ul.bandits.ExploreThenCommit(2, horizon=10**6), "ucb": ul.UCB(2)}
    result = ul.bandits.simulate(rivals, [0.1, 0.9], 200, n_seeds=5, seed=0)
    assert result.finding().startswith("After 200 simulated rounds, ucb has the lowest mean regret")
    assert result.finding().endswith(f"against {result['blind'].mean[-1]:.3g} for blind.")


def test_a_log_says_what_a_policy_would_earn():
    arms = np.tile([0, 1], 200)
    log = ul.bandits.Log.of(arms, arms.astype(float), np.full(400, 0.5))
    found = ul.bandits.evaluate(log, {1: 1.0}).finding()
    assert found.startswith("The policy would earn 1 for each decision")
    assert found.endswith("The logging policy earned 0.5.")


def test_a_clone_says_how_often_it_agrees():
    states = np.tile([0, 1, 1, 1], 25)
    found = ul.behavior_cloning(states, states, holdout=0, seed=0).finding()
    assert "takes the expert's action in 100.0% of the decisions that it learned from" in found


def test_travellers_tastes_and_the_busiest_link_are_named(demo):
    fit = ul.load(demo / "city" / "city.fit")
    assert "Travellers avoid length_km (-12" in fit.finding()
    flows = fit.model.flows(fit.demand)
    flow, link = max(zip(flows.links["flow"], flows.links["link_id"], strict=True))
    assert flows.finding().endswith(f"The busiest link, {link}, carries {flow:.4g}.")
