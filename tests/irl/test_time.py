"""A fit in a model that varies with the step equals that with its states copied."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from timed_worlds import WEIGHTS, WORLDS, A, H, S, TimedWorld, on_time
from worlds import differences

import ulterior as ul
from ulterior.core.errors import InputError
from ulterior.imitate.maxent import objective
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.model.factors import Factors

SALVAGE = {"fixed": {"x3": 1.0}}
each_world = pytest.mark.parametrize("world", WORLDS, ids=lambda world: "+".join(world.parts))


def log_of(world, episodes=300):
    return ul.simulate(world.mdp, ul.soft_value_iteration(world.mdp).policy, episodes, seed=1)


def both_fits(world, log, features=None, **options):
    features = world.features if features is None else features
    copied = world.copied, world.copied_features(features), world.copied_log(log)
    ours = ul.maxent_irl(world.mdp, features, log, **options)
    return ours, ul.maxent_irl(*copied, **SALVAGE, **options)


@cache
def fits():
    return both_fits(WORLDS[0], log_of(WORLDS[0]))


@each_world
@pytest.mark.parametrize(
    "options", [{}, {"errors": "robust"}, {"errors": "outer-product"}, {"estimator": "matching"}]
)
def test_weights_errors_and_likelihood(world, options, segments):
    ours, copied = both_fits(world, log_of(world), **options)
    assert ours.estimator == options.get("estimator", "likelihood")
    assert_allclose(ours.weights, copied.weights[:3], atol=1e-6)
    assert_allclose(ours.std_errors, copied.std_errors[:3], rtol=1e-5)
    assert ours.log_likelihood == pytest.approx(copied.log_likelihood)


def test_matching_where_the_log_hides_some_moves():
    log = log_of(world := WORLDS[0])
    log = log.replace(next_states=np.where(np.arange(log.n_steps) % 7, log.next_states, -1))
    ours, copied = both_fits(world, log, estimator="matching")
    assert_allclose(ours.weights, copied.weights[:3], atol=1e-6)
    assert_allclose(ours.std_errors, copied.std_errors[:3], rtol=1e-5)


@each_world
@pytest.mark.parametrize("estimator", ["likelihood", "matching"])
def test_an_exact_occupancy_gives_the_true_weights(world, estimator):
    visits = ul.occupancy(world.mdp, ul.soft_value_iteration(world.mdp).policy, "per-step")
    fit = ul.maxent_irl(world.mdp, world.features, visits, estimator=estimator)
    assert_allclose(fit.weights, WEIGHTS, atol=1e-6)


def test_without_times_only_features_that_do_not_vary_can_be_matched():
    world = TimedWorld(("transitions", "availability", "final values"))
    visits = ul.occupancy(world.mdp, ul.soft_value_iteration(world.mdp).policy)
    assert_allclose(ul.maxent_irl(world.mdp, world.features, visits).weights, WEIGHTS, atol=1e-6)
    with pytest.raises(InputError, match="whose times are unknown"):
        ul.maxent_irl(world.mdp, WORLDS[1].features, visits)


def test_the_gradient_solver():
    options = {"solver": "gradient", "step_size": 0.3, "max_iterations": 20}
    with pytest.warns(UserWarning, match="features differ"):
        ours, copied = both_fits(WORLDS[0], log_of(WORLDS[0]), **options)
    assert_allclose(ours.iterates, copied.iterates[:, :3], atol=1e-10)
    visits = [ul.occupancy(fit.mdp, fit.policy) for fit in (ours, copied)]
    assert_allclose(visits[0], visits[1].reshape(H, S, A).sum(axis=0), atol=1e-10)


def test_a_neural_reward():
    log = log_of(world := TimedWorld(("transitions", "features", "availability")), 1000)
    fit = ul.imitate.neural_irl(world.mdp, world.features, log, hidden=(), l2=0, seed=0)
    linear = both_fits(world, log)[1]
    assert fit.log_likelihood == pytest.approx(linear.log_likelihood, abs=0.05)
    assert_allclose(fit.rewards[~world.closed], fit.reward(world.features)[~world.closed], 1e-5)
    assert_array_equal(fit.carried_to(world.mdp, world.features).rewards, fit.rewards)
    assert_array_equal(fit.table()["step"], np.repeat(np.arange(H), S * A))


def test_a_year_and_its_square_are_told_apart():
    world, steps = WORLDS[1], np.arange(H)[:, None, None] + np.zeros((S, A))
    chosen, log = np.arange(A) == 1, log_of(world)
    near, far = (
        ul.maxent_irl(world.mdp, np.stack([chosen * t**n for n in range(3)], -1), log)
        for t in (steps, steps + 2000)
    )
    assert far.log_likelihood == pytest.approx(near.log_likelihood, abs=1e-6)
    assert_allclose(
        [far.weights[2], far.std_errors[2]], [near.weights[2], near.std_errors[2]], 1e-5
    )


def test_the_step_alone_changes_no_choice():
    world = WORLDS[1]
    features = {"x": world.features[..., 1], "t": np.arange(H)[:, None, None] * np.ones((S, 1))}
    assert ul.maxent_irl(world.mdp, features, log_of(world)).unidentified == ("t",)


def test_every_form_of_features_keeps_only_the_columns_that_vary():
    world, pairs = WORLDS[0], WORLDS[0].mdp.pairs
    named = {f"x{at}": world.features[..., at] for at in (2, 1, 0)}
    listed = [sparse.csr_array(each.reshape(S * A, 3)) for each in world.features]
    for given in world.features, world.features.tolist(), named, listed:
        features = ul.Features.of(given, pairs, ["x0", "x1", "x2"])
        assert sorted(features.by_step) == [1, 2]
        assert_allclose(
            world.mdp.replace(pair_rewards=features.rewards(WEIGHTS)).rewards, world.rewards
        )
    by_state = ul.Features.of(world.features[:, :, :1], pairs)
    assert_array_equal(by_state.dense(), world.features[:, :, 0].reshape(H * S, 3))
    for given in listed, by_state:
        dense = world.features if given is listed else np.repeat(world.features[:, :, :1], A, 2)
        options = {"estimator": "matching"}
        ours = ul.maxent_irl(world.mdp, given, log_of(world), **options)
        copied = both_fits(world, log_of(world), dense, **options)[1]
        assert_allclose(ours.std_errors, copied.std_errors[:3], rtol=1e-5)


def test_too_many_features_for_a_matrix_of_curvature(monkeypatch):
    expected = fits()[1].weights[:3]
    monkeypatch.setattr(objective, "MOST_WEIGHTS_FOR_MATRIX", 1)
    fit = ul.maxent_irl(WORLDS[0].mdp, WORLDS[0].features, log_of(WORLDS[0]), errors="none")
    assert_allclose(fit.weights, expected, atol=1e-4)


def test_the_analyses(tmp_path):
    fits()[0].save(tmp_path / "fit")
    ours, copied, analyse = ul.load(tmp_path / "fit"), fits()[1], ul.analyse
    for question in analyse.feature_counts, analyse.action_shares:
        mine, its = question(ours).table(), question(copied).table()
        for name in list(mine)[1:]:
            assert_allclose(mine[name], its[name][:3], rtol=1e-5)
    mine, its = (analyse.check(fit, fit.demonstrations).table() for fit in (ours, copied))
    for name, values in list(mine.items())[1:]:
        assert_allclose(values[[0, -1]], its[name][[0, -1]], rtol=1e-5, err_msg=str(mine))
    mine, its = (analyse.bootstrap(fit, 10).std_errors for fit in (ours, copied))
    assert_allclose(mine, its[:3], rtol=1e-4)
    mine, its = (analyse.latent_classes(fit, vary="x1", starts=1) for fit in (ours, copied))
    assert mine.log_likelihood == pytest.approx(its.log_likelihood)
    ul.report.write_page(ours, tmp_path / "page.html")
    assert "varying by step" in (tmp_path / "page.html").read_text()


def test_what_if():
    (ours, copied), world, other = fits(), WORLDS[0], TimedWorld(seed=1)
    moved = TimedWorld()
    moved.moves = other.moves
    new = np.where(world.closed[..., None], 0, other.moves)
    flat = other.features[..., 0].reshape(H * S, A)
    for mine, its in [
        ({"scale": {"x1": 2}}, {"scale": {"x1": 2}}),
        ({"features": {"x1": other.features[0, ..., 0]}}, {"features": {"x1": flat}}),
        (
            {"features": {"x0": other.features[..., 1]}},
            {"features": {"x0": other.features[..., 1].reshape(H * S, A)}},
        ),
        ({"transitions": new}, {"transitions": moved.copied, "features": {"x3": moved.salvage}}),
    ]:
        found, expected = (
            ul.analyse.what_if(f, **c).table() for f, c in [(ours, mine), (copied, its)]
        )
        for name in list(found)[1:]:
            assert_allclose(found[name], expected[name][:-1], rtol=1e-4, atol=1e-8)


def test_a_what_if_that_opens_an_action_needs_its_features_at_that_step():
    fit, world = fits()[0], WORLDS[0]
    with pytest.raises(InputError, match="is new at step 0"):
        ul.analyse.what_if(fit, transitions=world.moves)
    found = ul.analyse.what_if(fit, transitions=world.moves, features=world.features)
    assert found["change"][0] > 0  # More options are worth more.


def test_fits_with_other_options_at_some_steps_are_not_compared():
    ours, world = fits()[0], TimedWorld(("transitions", "features", "final values", "terminal"))
    wider = ul.maxent_irl(world.mdp, world.features, ours.demonstrations, fixed={"x0": 0})
    with pytest.raises(InputError, match=r"choices|options"):
        ul.analyse.likelihood_ratio(wider, ours)


def test_a_log_is_checked_against_its_own_steps():
    world = WORLDS[0]
    step, state, action = np.argwhere(world.closed)[-1]
    closed = ul.Demonstrations([[state]], [[action]], first_step=step)
    with pytest.raises(InputError, match=f"unavailable at time {step}"):
        ul.maxent_irl(world.mdp, world.features, closed)
    ahead = ((world.moves[0, 0, 0] > 0) & (world.moves[1, 0, 0] == 0)).argmax()
    Decisions.of(world.mdp, ul.Demonstrations([[0, ahead]], [[0]]))
    with pytest.raises(InputError, match=f"cannot lead to {ahead} at time 1"):
        Decisions.of(world.mdp, ul.Demonstrations([[0, ahead]], [[0]], first_step=1))
    with pytest.raises(InputError, match="occupancy then must be 0"):
        ul.maxent_irl(world.mdp, world.features, np.ones((H, S, A)))
    with pytest.raises(InputError, match="features for 4 steps, but the horizon is 5"):
        ul.maxent_irl(world.mdp, world.features[1:], log_of(world))
    gap = world.features.copy()
    gap[3, 2, 1, 2] = np.nan
    with pytest.raises(InputError, match=r"'x2' is missing \(nan\) at state 2, action 1, step 3"):
        ul.Features.of(gap, world.mdp.pairs)


def with_counted_rises(world):
    """A move goes up by the step's own drift, and by a counted 0, 1 or 2 that all steps share."""
    drifts = np.array([0, 3, 3, 0, 5])
    step, state, action, rise = np.indices((H, S, A, 3))
    world.moves = np.zeros((H, S, A, S))
    world.moves[step, state, action, (state * action + drifts[step] + rise) % S] = [0.5, 0.3, 0.2]
    log = log_of(world, 60)
    seen = (log.next_states - log.states * log.actions - drifts[log.steps]) % S
    moves, drifts = world.mdp.pair_transitions.tocoo(), np.array([0, 3, 5])
    layer, pair = np.divmod(moves.row, S * A)
    rises = (moves.col - pair // A * (pair % A) - drifts[layer]) % S
    counts = np.bincount(seen).astype(float)
    parts = counts, counts / counts.sum(), np.arange(moves.nnz), rises[:, None], seen[None]
    return log, world.mdp.with_factors(Factors(np.array([0, 3]), *parts))


@pytest.mark.parametrize("parts", [("features", "final values"), ()])
def test_counted_moves_that_span_the_steps(parts, segments):
    log, counted = with_counted_rises(world := TimedWorld(parts))
    choices, pattern = np.zeros((H, S, A)), world.moves
    np.add.at(choices, (log.steps, log.states, log.actions), 1)

    def plain(at):
        """The joint log-likelihood, by way of the copies."""
        chances, twin = np.append(at[3:], 1 - at[3:].sum()), TimedWorld(parts)
        twin.moves = np.select([pattern == share for share in (0.5, 0.3, 0.2)], chances)
        twin.rewards = twin.features @ at[:3]
        policies = ul.soft_value_iteration(twin.copied).policy.probabilities()
        logs = np.log(on_time(policies))
        return (choices * logs).sum() + counted.factors.counts @ np.log(chances)

    fit = ul.maxent_irl(counted, world.features, log)
    top = np.append(fit.weights, fit.mdp.probabilities[:2])
    assert np.abs(fit.mdp.probabilities - counted.probabilities).max() > 1e-4
    assert_allclose(differences(plain, top), 0, atol=0.1)  # The curvature is in the thousands.
    rewards = objective.RewardObjective(Decisions.of(counted, log))
    point = objective.WeightObjective(rewards, fit.features).at(np.append(WEIGHTS, [0.2, 0.3, 0.5]))
    gradient = point.gradient + np.append(0 * WEIGHTS, counted.factors.counts / [0.2, 0.3, 0.5])
    expected = differences(plain, np.append(WEIGHTS, [0.2, 0.3]))
    assert_allclose(np.append(gradient[:3], gradient[3:5] - gradient[5]), expected, rtol=1e-6)
    same, given = (ul.analyse.what_if(fit, scale={"x1": 2}, transitions=t) for t in (None, fit.mdp))
    assert_allclose(given["high_95"], same["high_95"], rtol=1e-4)
