"""Simulated experts, whose true weights are known."""

import numpy as np
import pytest
from scipy import sparse
from worlds import expert, grid

import ulterior as ul
from ulterior.core.errors import ConvergenceWarning

TRUE = np.array([0.6, -0.4, 0.3])
FEATURES = np.random.default_rng(0).normal(size=(16, 3))
UNIFORM = np.full(16, 1 / 16)
both_estimators = pytest.mark.parametrize("estimator", ["likelihood", "matching"])


def episodes(mdp, n=400, features=FEATURES, weights=TRUE, seed=0, **options):
    return ul.simulate(mdp, expert(mdp, features, weights), n, seed=seed, **options)


def assert_recovered(fit, true=TRUE, most_error=0.1):
    assert fit.converged
    assert (fit.std_errors < most_error).all()
    assert (np.abs(fit.weights - true) < 4 * fit.std_errors).all()


@both_estimators
@pytest.mark.parametrize("horizon", [None, 7])
@pytest.mark.parametrize("terminal", [None, [5]])
def test_an_exact_occupancy_gives_the_true_weights(estimator, horizon, terminal):
    mdp = ul.MDP(grid(4), discount=0.9, horizon=horizon, start=UNIFORM, terminal=terminal)
    kind = "per-step" if horizon and estimator == "likelihood" else "discounted"
    masses = ul.occupancy(mdp, expert(mdp, FEATURES, TRUE), kind)
    scale = 1 if horizon and terminal else 1e-9
    fit = ul.maxent_irl(mdp, FEATURES, ul.Occupancy(scale * masses), estimator=estimator)
    np.testing.assert_allclose(fit.weights, TRUE, atol=1e-8)
    assert np.isnan(fit.std_errors).all()


@both_estimators
def test_episodes_cut_at_half_the_horizon(estimator):
    mdp = ul.MDP(grid(4), horizon=20)
    assert_recovered(ul.maxent_irl(mdp, FEATURES, episodes(mdp, steps=10), estimator=estimator))


@both_estimators
def test_episodes_of_lengths_three_and_seven_within_a_horizon_of_fifty(estimator):
    mdp = ul.MDP(grid(4), horizon=50)
    cut = [(s[:n], a[:n]) for (s, a), n in zip(episodes(mdp, 2000), [3, 7] * 1000, strict=True)]
    shown = ul.Demonstrations(*zip(*cut, strict=True))
    assert_recovered(ul.maxent_irl(mdp, FEATURES, shown, estimator=estimator))


@both_estimators
def test_a_log_that_hides_where_episodes_end_and_also_cuts_them(estimator):
    moves = 0.85 * grid(4)
    moves[:, :, 15] += 0.15
    mdp = ul.MDP(moves, discount=0.95, terminal=[15])
    rows = [(s[s != 15], a[s != 15]) for s, a in episodes(mdp, 20_000, steps=4)]
    shown = ul.Demonstrations(*zip(*rows, strict=True))
    assert_recovered(ul.maxent_irl(mdp, FEATURES, shown, estimator=estimator), most_error=0.02)


@pytest.mark.parametrize(
    "model", [{"horizon": 8}, {"discount": 0.9}, {"discount": 0.9, "terminal": [5]}]
)
def test_unordered_draws_with_a_start_distribution(model):
    mdp = ul.MDP(grid(4), start=UNIFORM, **model)
    masses = ul.occupancy(mdp, expert(mdp, FEATURES, TRUE)).ravel()
    drawn = np.random.default_rng(0).choice(64, 50_000, p=masses / masses.sum())
    draws = ul.Demonstrations.unordered(*np.divmod(drawn, 4))
    assert_recovered(ul.maxent_irl(mdp, FEATURES, draws, estimator="matching"))
    assert_recovered(ul.maxent_irl(mdp, FEATURES, draws))


@pytest.mark.parametrize(
    ("model", "estimator", "cause"),
    [
        ({}, None, "start distribution"),
        ({"start": UNIFORM}, "likelihood", "time of each decision"),
        ({"start": UNIFORM, "terminal": [5]}, None, "how long episodes last"),
        ({"start": UNIFORM, "discount": 0.5}, None, "how much to discount"),
    ],
)
def test_unordered_draws_that_cannot_be_compared_are_refused(model, estimator, cause):
    draws = ul.Demonstrations.unordered([0, 1], [2, 3])
    with pytest.raises(ul.InputError, match=cause):
        ul.maxent_irl(ul.MDP(grid(4), horizon=5, **model), FEATURES, draws, estimator=estimator)


def test_the_estimators_agree_on_whole_episodes_under_deterministic_moves():
    mdp = ul.MDP(grid(4, slip=0), horizon=8)
    first, second = (
        ul.maxent_irl(mdp, FEATURES, episodes(mdp), estimator=name, errors="hessian")
        for name in ("likelihood", "matching")
    )
    np.testing.assert_allclose(first.weights, second.weights, atol=1e-9)
    np.testing.assert_allclose(first.std_errors, second.std_errors, rtol=1e-5)
    assert first.log_likelihood == pytest.approx(second.log_likelihood)


@both_estimators
@pytest.mark.parametrize("model", [{"horizon": 8}, {"discount": 0.999}])
def test_a_constant_and_a_duplicate_are_named_and_leave_the_rest_unchanged(estimator, model):
    mdp = ul.MDP(grid(4), **model)
    shown = episodes(mdp, steps=8)
    clean = ul.maxent_irl(mdp, FEATURES, shown, estimator=estimator)
    wider = np.column_stack([FEATURES, np.full(16, 3.0), 2 * FEATURES[:, 2]])
    for features in (wider, sparse.csr_array(wider)):
        fit = ul.maxent_irl(mdp, features, shown, names="abcde", estimator=estimator)
        assert (fit.unidentified, fit.unbounded) == (("c", "d", "e"), ())
        assert np.isnan(fit.std_errors[2:]).all()
        np.testing.assert_allclose(fit.weights[:2], clean.weights[:2], atol=1e-7)
        np.testing.assert_allclose(fit.std_errors[:2], clean.std_errors[:2], rtol=1e-5)
        assert "cannot fix the weights of: c, d and e" in fit.summary()


def test_a_shaping_term_is_unidentified():
    mdp, potential = ul.MDP(grid(4), discount=0.9), np.arange(16.0)
    shaping = 0.9 * grid(4) @ potential - potential[:, None]
    features = dict(zip("abc", FEATURES.T, strict=True)) | {"shaping": shaping}
    assert ul.maxent_irl(mdp, features, episodes(mdp, steps=8)).unidentified == ("shaping",)


@both_estimators
@pytest.mark.parametrize("model", [{"horizon": 12}, {"discount": 0.95}, {"discount": 1}])
@pytest.mark.parametrize("slip", [0, 0.2])
def test_a_constant_and_one_of_two_goals_are_recovered_where_episodes_end(estimator, model, slip):
    mdp = ul.MDP(grid(4, slip), terminal=[3, 12], **model)
    features, true = np.column_stack([np.ones(16), np.arange(16) == 3]), np.array([-1.7, 1.5])
    shown = episodes(mdp, 5000, features, true)
    assert_recovered(ul.maxent_irl(mdp, features, shown, estimator=estimator), true)


def test_total_reward_with_no_feasible_weights_is_an_error():
    mdp = ul.MDP(grid(4, slip=0), terminal=[3], discount=1)
    shown = ul.simulate(mdp, np.full((16, 4), 0.25), 20, seed=0)
    with pytest.raises(ul.InputError, match="infinite"):
        ul.maxent_irl(mdp, (np.arange(16) == 3)[:, None], shown)


def test_state_features_given_for_each_action_and_an_action_that_nobody_took():
    moves = np.concatenate([grid(4), np.broadcast_to(np.eye(16)[0], (16, 1, 16))], axis=1)
    mdp, shown = ul.MDP(moves, horizon=8), episodes(ul.MDP(grid(4), horizon=8))
    by_state = ul.maxent_irl(mdp, FEATURES, shown)
    by_pair = ul.maxent_irl(mdp, np.repeat(FEATURES[:, None], 5, axis=1), shown)
    assert by_state.converged
    np.testing.assert_allclose(by_pair.weights, by_state.weights, atol=1e-9)


@both_estimators
@pytest.mark.parametrize("model", [{"horizon": 47}, {"discount": 0.9999}])
def test_rescaling_or_shifting_a_feature_rescales_only_its_weight(estimator, model):
    mdp, scales = ul.MDP(grid(4), **model), np.array([1e-6, 1e6, 1])
    shown = episodes(mdp, 100, steps=47)
    clean = ul.maxent_irl(mdp, FEATURES, shown, estimator=estimator)
    fit = ul.maxent_irl(mdp, FEATURES * scales + [0, 0, 1e6], shown, estimator=estimator)
    np.testing.assert_allclose(fit.weights * scales, clean.weights, rtol=1e-6)
    np.testing.assert_allclose(fit.std_errors * scales, clean.std_errors, rtol=1e-4)


def test_forty_seven_steps_in_one_state_give_the_log_odds_and_the_binomial_error():
    shown = ul.Demonstrations([[0] * 47], [[1] * 40 + [0] * 7])
    fit = ul.maxent_irl(ul.MDP(np.ones((1, 2, 1)), horizon=47), [[[0], [1000]]], shown)
    assert fit.weights[0] * 1000 == pytest.approx(np.log(40 / 7))
    assert fit.std_errors[0] * 1000 == pytest.approx(np.sqrt(1 / 40 + 1 / 7), rel=1e-5)


@both_estimators
@pytest.mark.parametrize("slip", [0, 0.2])
@pytest.mark.parametrize("model", [{"horizon": 8}, {"discount": 0.9}])
@pytest.mark.parametrize("seed", range(3))
def test_a_deterministic_expert_is_reproduced_with_finite_weights(estimator, slip, model, seed):
    mdp = ul.MDP(grid(4, slip), FEATURES @ TRUE, **model)
    best = ul.solve(mdp, tol=1e-10)
    shown = ul.simulate(mdp, best.policy, 50, steps=8, seed=seed)
    fit = ul.maxent_irl(mdp, FEATURES, shown, estimator=estimator)
    assert np.isfinite(fit.weights).all()
    assert "looks deterministic" in fit.summary()
    np.testing.assert_allclose(ul.evaluate_policy(mdp, fit.policy).values, best.values, atol=0.05)


def test_one_weight_that_runs_off_is_named_and_the_others_stay_right():
    rewards = np.where(np.arange(4) == 3, -np.inf, (FEATURES @ TRUE)[:, None])
    without = ul.MDP(grid(4), rewards, horizon=8)
    shown = ul.simulate(without, ul.soft_value_iteration(without).policy, 400, seed=0)
    features = dict(zip("abc", FEATURES.T, strict=True)) | {"right": np.eye(4)[[3] * 16]}
    fit = ul.maxent_irl(ul.MDP(grid(4), horizon=8), features, shown)
    clean = ul.maxent_irl(without, FEATURES, shown)
    assert (fit.unbounded, fit.unidentified, fit.reproduces_expert) == (("right",), (), False)
    np.testing.assert_allclose(fit.weights[:3], clean.weights, atol=1e-6)
    np.testing.assert_allclose(fit.std_errors, [*clean.std_errors, np.nan], rtol=1e-4)


def test_draws_that_no_policy_can_match_still_give_a_policy_that_heads_for_them():
    mdp = ul.MDP(grid(4), horizon=6, start=UNIFORM)
    draws = ul.Demonstrations.unordered([15] * 20, [1] * 20)
    fit = ul.maxent_irl(mdp, np.eye(16)[:, 15:], draws)
    assert "No policy matches" in fit.summary()
    assert fit.policy.probabilities(0)[14, 3] > 0.99


def test_the_penalty_on_such_draws_does_not_depend_on_a_shared_multiple_of_the_features():
    mdp, goal = ul.MDP(grid(4), horizon=6, start=UNIFORM), np.eye(16)[15]
    draws = ul.Demonstrations.unordered([15] * 20, [1] * 20)
    near, far = (
        ul.maxent_irl(mdp, np.c_[goal, FEATURES[:, 0] + times * goal], draws)
        for times in (1e3, 1e6)
    )
    np.testing.assert_allclose(near.rewards, far.rewards, rtol=1e-4)


def test_one_hot_features_over_a_hundred_thousand_states():
    n_states, rng = 100_000, np.random.default_rng(0)
    ahead = (np.arange(n_states)[:, None] + [-1, 1]) % n_states
    moves = sparse.csr_array((np.ones(2 * n_states), ahead.ravel(), np.arange(2 * n_states + 1)))
    mdp, features = ul.MDP(moves, horizon=6), sparse.eye_array(n_states)
    true = rng.normal(size=n_states)
    policy = ul.soft_value_iteration(mdp.replace(rewards=true)).policy
    shown = ul.simulate(mdp, policy, 100_000, seed=0)
    fit = ul.maxent_irl(mdp, features, shown, l2=1.0)
    # At the penalised maximum, each state's excess of visits equals its weight.
    starts = np.bincount(shown.states[shown.steps == 0], minlength=n_states)
    expected = 100_000 * ul.occupancy(mdp, fit.policy, start=starts / 100_000).sum(axis=1)
    seen = np.bincount(shown.states, minlength=n_states)
    np.testing.assert_allclose(seen - expected, fit.weights, atol=1e-3)
    assert np.corrcoef(fit.weights, true)[0, 1] > 0.5


@pytest.mark.parametrize("model", [{"horizon": 6}, {"discount": 0.8}])
def test_the_gradient_solver_returns_the_policy_with_the_occupancy_of_the_mixture(model):
    mdp = ul.MDP(grid(4), start=UNIFORM, **model)
    masses = ul.occupancy(mdp, expert(mdp, FEATURES, 3 * TRUE))
    with pytest.warns(ConvergenceWarning):
        fit = ul.maxent_irl(
            mdp, FEATURES, masses, solver="gradient", step_size=0.5, max_iterations=8
        )
    policies = [expert(mdp, FEATURES, weights) for weights in fit.iterates]
    kind = "per-step" if mdp.horizon else "discounted"
    mixed = np.mean([ul.occupancy(mdp, policy, kind) for policy in policies], axis=0)
    np.testing.assert_allclose(ul.occupancy(mdp, fit.policy, kind), mixed, atol=1e-12)
    plain_mean = np.mean([np.asarray(policy) for policy in policies], axis=0)
    assert np.abs(ul.occupancy(mdp, plain_mean, kind) - mixed).max() > 1e-3
    gaps = [(masses - ul.occupancy(mdp, p)).sum(axis=1) @ FEATURES / masses.sum() for p in policies]
    np.testing.assert_allclose(np.diff(fit.iterates, axis=0), 0.5 * np.array(gaps[:-1]), atol=1e-12)


def test_the_gradient_solver_finds_its_own_step_and_reaches_the_same_weights():
    mdp = ul.MDP(grid(4), horizon=8)
    shown = episodes(mdp)
    fit = ul.maxent_irl(mdp, FEATURES, shown, solver="gradient")
    assert fit.converged
    best = ul.maxent_irl(mdp, FEATURES, shown, estimator="matching")
    np.testing.assert_allclose(fit.weights, best.weights, atol=1e-5)


def test_an_iteration_cap_is_never_quiet():
    mdp = ul.MDP(grid(4), horizon=8)
    with pytest.warns(ConvergenceWarning):
        fit = ul.maxent_irl(mdp, FEATURES, episodes(mdp), max_iterations=1)
    assert not fit.converged
    assert "did not converge" in fit.summary()


def test_a_refit_takes_an_occupancy_as_an_array_and_refuses_text_as_a_fixed_weight():
    mdp = ul.MDP(grid(4), discount=0.9, start=UNIFORM)
    fit = ul.maxent_irl(mdp, FEATURES, episodes(mdp, 20, steps=10))
    exact = fit.refit(ul.occupancy(mdp, expert(mdp, FEATURES, TRUE)))
    np.testing.assert_allclose(exact.weights, TRUE, atol=1e-7)
    with pytest.raises(ul.InputError, match="'x0' cannot be fixed at one"):
        fit.refit(fixed={"x0": "one"})
