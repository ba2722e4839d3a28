"""`device="gpu"`, run on JAX's CPU build, against the compiled engine.

JAX compiles for every new shape, so the tests share a few models that are awkward in many ways.
"""

import weakref

import numpy as np
import pytest
from irl.test_factored_transitions import FEATURES, simulated
from timed_worlds import TimedWorld

import ulterior as ul
from ulterior.imitate.maxent import neural
from ulterior.plan.chains import ChainSystem
from ulterior.plan.soft.device import runtime
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft_values import sweeps_for

jax = pytest.importorskip("jax", minversion="0.8")
TIMED = TimedWorld()


def close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    """The CPU stands in for a missing GPU. Small models are split into groups as large ones are."""
    monkeypatch.setattr(runtime, "PLATFORM", jax.default_backend())
    monkeypatch.setattr("ulterior.plan.soft.device.layout.LEAST_SAVING", 200)
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)  # It halves the compiling.
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def step_by_step(monkeypatch):
    """Each step is a checkpoint segment."""
    monkeypatch.setattr("ulterior.plan.soft.device.finite.SEGMENT_BYTES", 0)
    monkeypatch.setattr("ulterior.plan.soft.device.finite.SHARE_FOR_WHOLE", 0)


def hubs(**timing):
    """State 0 has 20 actions, one of which leads anywhere; all may lead to 39, which is the end."""
    rng, states = np.random.default_rng(0), np.arange(40)
    moves = rng.random((40, 20, 40)) * (rng.random((40, 20, 40)) < 0.03)
    moves[states, :, (states + 1) % 39], moves[:, :, 39], moves[0, 0] = 1, 0, 1
    moves[:, 0, 39] = 0.5
    moves /= moves.sum(axis=-1, keepdims=True)
    moves[1:, 3:] = moves[1::2, 2] = 0
    features = rng.normal(size=(40, 2)) - [3, 0]
    return ul.MDP(moves, features @ [1, 0.5], terminal=[39], **timing), features


def log_of(mdp, episodes=300):
    return ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, episodes, seed=0)


def same_fits(*given, **options):
    expected, found = (ul.maxent_irl(*given, **options, device=on) for on in ("cpu", "gpu"))
    assert found.converged
    for name in "weights", "std_errors", "log_likelihood":
        close(getattr(found, name), getattr(expected, name), 1e-8)
    close(found.policy, expected.policy, 1e-8)
    return found


def same_sweeps(mdp, features):
    features, rng, results = ul.Features.of(features, mdp.pairs), np.random.default_rng(0), []
    n_times, chances = mdp.horizon or 1, mdp.entries * rng.uniform(0.9, 1, len(mdp.entries))
    cells = Cells(keys := np.arange(0, n_times * mdp.n_states, 3), rng.normal(size=len(keys)))
    offered = np.arange(len(mdp.pairs)) if mdp.offered is None else np.flatnonzero(mdp.offered)
    choices = Cells(probes := offered[::4], rng.random(len(probes)))
    for device in "cpu", "gpu":
        solved = sweeps_for(mdp, device).solve(
            features.rewards(np.ones(len(features))), keys, chances
        )
        sweeps = solved.sweeps
        found = [solved.values, sweeps.values_ahead(), sweeps.policy_at(n_times - 1, slice(2, 9))]
        found += [sweeps.flows(cells), sweeps.flows_by_step(cells), *sweeps.likelihood(choices)]
        for by in "cells", "masses", "positive masses":
            found += sweeps.differentiate(features, cells, by, probes)
        results.append(found)
    for expected, found in zip(*results, strict=True):
        close(found, expected)


def test_every_sweep_agrees_where_all_varies_with_the_step(step_by_step):
    same_sweeps(TIMED.mdp, TIMED.features)


@pytest.mark.parametrize("discount", [0, 0.9999, 1])
def test_every_sweep_agrees_at_hubs_with_no_horizon(discount):
    mdp, features = hubs(discount=discount)
    same_sweeps(mdp, features)
    layout = sweeps_for(mdp, "gpu").layout
    with runtime.on_gpu():
        groups = (
            layout.backward.menus.pairs,
            layout.backward.matrix.rows,
            layout.forward.matrix.rows,
        )
    assert min(map(len, groups)) > 1


@pytest.mark.parametrize("timed", [True, False])
def test_soft_values_and_occupancies_agree(timed, step_by_step):
    mdp = TIMED.mdp if timed else hubs(discount=0.9999)[0]
    expected, found = (ul.soft_value_iteration(mdp, 0.5, device=on) for on in ("cpu", "gpu"))
    close(found.q, expected.q)
    assert np.abs(found.values - expected.values).max() <= found.error_bound + expected.error_bound
    for policy in found.policy, expected.policy, expected.policy.probabilities():
        for how in {}, {"kind": "average", "steps": 3}, {"kind": "per-step", "steps": 2}:
            on_cpu = ul.occupancy(mdp, expected.policy, **how)
            close(ul.occupancy(mdp, policy, **how, device="gpu"), on_cpu)


@pytest.mark.parametrize("estimator", ["likelihood", "matching"])
def test_a_fit_agrees_where_all_varies_with_the_step(estimator, step_by_step):
    same_fits(TIMED.mdp, TIMED.features, log_of(TIMED.mdp), estimator=estimator, constant=False)


def test_a_fit_agrees_where_the_values_diverge_at_the_start():
    mdp, features = hubs(discount=1)
    with pytest.raises(ul.UnboundedError, match="The soft value of state"):
        ul.soft_value_iteration(mdp.replace(rewards=np.zeros(40)), device="gpu")
    same_fits(mdp, features, log_of(mdp), constant=False)


def test_a_chain_that_the_iteration_cannot_solve_is_factored(monkeypatch):
    mdp, _ = hubs(discount=0.9999)
    expected = ul.soft_value_iteration(mdp).values
    with monkeypatch.context() as patch:
        patch.delattr(ChainSystem, "solve")
        close(ul.soft_value_iteration(mdp, device="gpu").values, expected)
    monkeypatch.setattr("ulterior.plan.soft.device.chains.MOST_STALLS", 0)
    close(ul.soft_value_iteration(mdp, device="gpu").values, expected)


def test_the_users_strict_settings_of_jax_neither_apply_nor_change():
    mdp, _ = hubs(discount=0.9999)
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"), jax.debug_infs(True):
        found = ul.soft_value_iteration(mdp, device="gpu")
        assert jax.config.jax_numpy_dtype_promotion == "strict"
    close(found.values, ul.soft_value_iteration(mdp).values)


def test_counted_transitions_are_fitted_alike():
    log, counted = simulated({"horizon": 6})
    assert same_fits(counted, FEATURES, log).nuisance is not None


@pytest.fixture
def plain():
    """A model with nothing awkward, and its log."""
    log, counted = simulated({"horizon": 6})
    return ul.MDP(counted.pair_transitions, horizon=6), FEATURES, log


def test_a_long_horizon_is_led_by_a_short_one_as_on_the_cpu(plain, monkeypatch, step_by_step):
    mdp, features = plain[0].replace(horizon=36, rewards=plain[1] @ [2, 2]), plain[1]
    unled = ul.maxent_irl(mdp, features, log := log_of(mdp))
    monkeypatch.setattr("ulterior.imitate.maxent.objective._WORK_OF_A_FIT", -np.inf)
    assert same_fits(mdp, features, log).trace[0] > unled.trace[0]


def test_a_pass_compiles_nothing_and_sends_only_the_weights(plain, monkeypatch, caplog):
    from ulterior.imitate.maxent.decisions import Decisions
    from ulterior.imitate.maxent.on_device import weight_objective

    mdp, features, log = plain
    objective = weight_objective(Decisions.of(mdp, log), ul.Features.of(features, mdp.pairs), "gpu")
    objective.at(np.zeros(2)).information()
    sent, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda array: sent.append(array.shape) or put(array))
    with jax.log_compiles():
        objective.at(np.ones(2)).information()
    assert set(sent) == {(2,)}
    assert not caplog.records


def test_a_fit_frees_the_gpu_and_its_file_needs_none(plain, monkeypatch, tmp_path):
    made = weakref.WeakSet()

    def watched(mdp, device):
        made.add(sweeps := sweeps_for(mdp, device))
        return sweeps

    monkeypatch.setattr("ulterior.imitate.maxent.on_device.sweeps_for", watched)
    fit = ul.maxent_irl(*plain, device="gpu")
    assert not made
    assert jax.numpy.ones(1).dtype == np.float32  # The user's own JAX is as it was.
    fit.save(tmp_path / "fit.ul")
    policy = fit.policy.probabilities()
    monkeypatch.setattr(runtime, "PLATFORM", "tpu")
    loaded = ul.load(tmp_path / "fit.ul")
    close(loaded.policy, policy)
    close(loaded.refit().weights, fit.weights, 1e-8)


def test_a_networks_objective_agrees_to_the_cpus_single_precision(plain, monkeypatch):
    points, estimate = [], neural.estimate_network

    def watched(objective, start, *rest):
        points.append(objective.at(np.random.default_rng(0).normal(size=len(start))))
        return estimate(objective, start, *rest)

    monkeypatch.setattr(neural, "estimate_network", watched)
    expected, found = (
        neural.neural_irl(*plain, hidden=[4], seed=0, device=on) for on in ("cpu", "gpu")
    )
    close(points[1].value, points[0].value, 1e-6)
    close(points[1].gradient, points[0].gradient, 1e-6)
    close(found.log_likelihood, expected.log_likelihood, 1e-3)


def test_the_command_takes_a_device(plain, cli, tmp_path, monkeypatch):
    (mdp, features, log), devices = plain, []
    columns = {"episode": log.episode_of, "step": log.steps, "state": log.states}
    ul.io.write_table(columns | {"action": log.actions}, tmp_path / "steps.csv")
    ul.io.write_transitions(mdp, tmp_path / "transitions.csv")
    ul.io.write_features(ul.Features.of(features, mdp.pairs), tmp_path / "features.csv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "ulterior.imitate.maxent.on_device.sweeps_for",
        lambda mdp, device: devices.append(device) or sweeps_for(mdp, device),
    )
    line = "fit steps.csv --transitions transitions.csv --features features.csv --horizon 6 --json"
    found = cli(*line.split(), "--device", "gpu").json
    close(list(found["weights"].values()), ul.maxent_irl(*plain).weights, 1e-8)
    assert devices == ["gpu"]
    monkeypatch.setattr(runtime, "PLATFORM", "tpu")
    outcome = cli(*line.split(), "--device", "gpu")
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert "JAX finds no GPU" in outcome.err


def test_too_little_memory_gets_one_line(plain, monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 6e9, "bytes_in_use": 4e9}

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "_gpu", Card)
        with pytest.raises(
            ul.TooLargeError, match=r"^It needs about 3.0 GB on the GPU, and 2.0 GB"
        ):
            runtime.require_room(3e9, "It")
    with pytest.raises(ul.TooLargeError, match=r"^The GPU ran out of memory"), runtime.on_gpu():
        jax.numpy.zeros(10**15).block_until_ready()
    with pytest.raises(ul.TooLargeError, match="A horizon of"):
        ul.soft_value_iteration(plain[0].replace(horizon=10**30), device="gpu")
    monkeypatch.setattr(runtime, "free_room", lambda: 1000)
    for mdp in plain[0], hubs(discount=0.9)[0]:
        with pytest.raises(ul.TooLargeError, match="GB on the GPU"):
            ul.soft_value_iteration(mdp, device="gpu")


def test_a_device_that_is_misspelt_or_lacks_jax_is_refused(plain, monkeypatch):
    with pytest.raises(ul.InputError, match="device is 'cuda'; choose from 'cpu'"):
        ul.maxent_irl(*plain, device="cuda")
    monkeypatch.setattr(runtime, "find_spec", lambda name: None)
    with pytest.raises(ul.InputError, match=r"ulterior\[gpu\]"):
        ul.occupancy(plain[0], np.zeros(8), device="gpu")
