"""Run by `test_cluster.py`, in a network that has only loopback. The last test costs a node."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from analysis.test_every_question import POPULATIONS, plain
from project.write_samples import of_panels, of_travellers

import ulterior as ul
from benchmarks.cluster.nodes import ADDRESS, cluster, kill
from ulterior.core.progress import watching

FEATURES = "length_km,left_turn,u_turn"


@pytest.fixture(scope="module", autouse=True)
def nodes():
    with cluster(2) as started:
        yield started


@pytest.fixture(scope="module")
def alone():
    city, rng = ul.routes.generate_city(15, seed=0), np.random.default_rng(0)
    model = ul.routes.RouteModel.of(city, {"length_km": -12.0, "left_turn": -0.5, "u_turn": -2.0})
    trips = model.sample(*rng.choice(city.links.values, (2, 3000)), seed=rng)
    return ul.routes.fit(trips, FEATURES, errors="robust")


@pytest.fixture(scope="module")
def command(alone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    tables = {"links": alone.network.table(), "nodes": alone.network.node_table()}
    for name, table in (tables | {"trips": alone.trips.table()}).items():
        ul.io.write_table(table, folder / f"{name}.parquet")
    options = [f"--{name}={folder / name}.parquet" for name in tables]
    options += ["--features", FEATURES, "--errors=robust", "--ray", ADDRESS]
    return ["routes", "fit", str(folder / "trips.parquet"), *options]


def assert_same(found, expected):
    np.testing.assert_allclose(found.weights, expected.weights, rtol=1e-8)
    np.testing.assert_allclose(found.std_errors, expected.std_errors, rtol=1e-6)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-12)


def fit_with_mishap(alone, mishap):
    waiting = [mishap]

    def watch(progress):
        if progress.detail.startswith("step 2,") and waiting:
            waiting.pop()()

    with watching(watch):
        found = ul.routes.fit(alone.trips, FEATURES, errors="robust", ray=ADDRESS)
    assert not waiting
    return found


def test_workers_read_their_own_trips_and_only_sums_travel(alone, command, cli, tmp_path):
    from ulterior.core.cluster.workers import traffic

    before = traffic["sent"] + traffic["received"]
    assert cli(*command, "--out", tmp_path / "fit").code == 0
    found = ul.load(tmp_path / "fit")
    assert_same(found, alone)
    assert (found.kept_trips, found.n_trips) == (None, 3000)
    assert traffic["sent"] + traffic["received"] - before < alone.trips.links.nbytes / 4


def test_a_fault_in_a_shard_is_the_usual_message(alone, tmp_path):
    table = {"trip_id": [1, 1, 2], "step": [0, 1, 0], "link_id": [0, 10**6, 0]}
    ul.io.write_table(table, tmp_path / "trips.parquet")
    stored = ul.io.open_trips(tmp_path / "trips.parquet", alone.network)
    with pytest.raises(ul.InputError, match="there is no link 1000000"):
        ul.routes.fit(stored, FEATURES, ray=ADDRESS)


FITS = {
    "panel": lambda: next(of_panels())[1][0],
    "random weights": lambda: POPULATIONS["random"](plain("one-shot")),
    "drift": lambda: POPULATIONS["drift by step"](plain("horizon")),
    "classes": lambda: POPULATIONS["classes"](plain("endless")),
    "groups": lambda: POPULATIONS["groups"](plain("routes")),
    "travellers": lambda: next(of_travellers()),
    "gaps": lambda: plain("gaps"),
    "gps": lambda: plain("gps"),
}


def assert_refits_alike(fit, replicates, folds):
    here, there = (ul.analyse.bootstrap(fit, replicates, ray=ray) for ray in (None, ADDRESS))
    assert np.isfinite(here.draws).any()
    np.testing.assert_allclose(there.draws, here.draws, rtol=1e-8)
    here, there = (ul.analyse.check(fit, folds=folds, ray=ray) for ray in (None, ADDRESS))
    np.testing.assert_allclose(there["bits"], here["bits"], rtol=1e-9)


def test_refits_are_the_same(alone):
    mdp = ul.MDP(np.random.default_rng(0).dirichlet(np.ones(4), (4, 2)), horizon=5)
    steps = ul.maxent_irl(
        mdp, np.eye(4)[:, :2], ul.simulate(mdp, np.full((4, 2), 0.5), 200, seed=0)
    )
    for fit in (alone, steps):
        assert_refits_alike(fit, 6, 5)


@pytest.mark.parametrize("kind", FITS)
def test_so_are_those_of_every_other_kind(kind):
    assert_refits_alike(FITS[kind](), 2, 2)


def test_a_reward_is_learned_and_earned_alike():
    env = ul.learn.Recipe("CartPole-v1", {"max_episode_steps": 60})
    shown = ul.learn.collect_episodes(env, lambda seen: int(3 * seen[2] + seen[3] > 0), 2, seed=0)

    def learned(ray):
        fit = ul.imitate.sampled_irl(env, shown, hidden=(2,), steps=1500, seed=0, ray=ray)
        earned = ul.learn.evaluate(env, fit.policy, 8, reward=fit.reward, seed=0, ray=ray)
        return fit.reward.weights, earned.returns

    for here, there in zip(learned(None), learned(ADDRESS), strict=True):
        assert here.any()
        np.testing.assert_allclose(there, here, rtol=1e-9)


def test_episodes_and_draws_are_the_same():
    def learned(ray):
        options = {"policy": "linear", "seed": 0, "ray": ray}
        trained = ul.learn.train("CartPole-v1", steps=3000, **options)
        taught = ul.dagger("CartPole-v1", lambda seen: int(seen[2] + seen[3] > 0), 200, **options)

        def sampler(state, action, rng):
            return int(rng.integers(3)), float(state == action)

        planned = ul.learn.model_based_rl(sampler, 3, 2, 200, discount=0.9, seed=0, ray=ray)
        return trained.learner.parameters, taught.policy.parameters, planned.values

    for here, there in zip(learned(None), learned(ADDRESS), strict=True):
        np.testing.assert_allclose(there, here, rtol=1e-9)


def drive(script, folder, **variables):
    """Return what a new driver prints, whose parent looks to Ray like `uv run`."""
    (folder / "driver.py").write_text(
        f"from ulterior.core.cluster.parts import *\nimport ray\n{script}"
    )
    (folder / "run").write_text(f"'{sys.executable}' driver.py; exit $?")
    options = {"cwd": folder, "env": os.environ | variables, "capture_output": True, "text": True}
    done = subprocess.run(["uv", "run", "driver.py"], executable="sh", timeout=120, **options)
    return done.stdout + done.stderr


def test_under_uv_the_folder_is_not_uploaded(tmp_path):
    script = (
        "from ray._private.runtime_env.uv_runtime_env_hook import hook\n"
        "from ray.experimental.internal_kv import _internal_kv_list\n"
        "machines('auto'); print('would upload:', 'working_dir' in hook(None))\n"
        "asked_for = dict(ray.get_runtime_context().runtime_env)\n"
        "print('uploaded:', _internal_kv_list('gcs://'), asked_for)"
    )
    assert "would upload: True\nuploaded: [] {}\n" in drive(script, tmp_path)


def test_nothing_starts_a_cluster(tmp_path):
    assert "address is 'local'" in drive("machines('auto')", tmp_path, RAY_ADDRESS="local")
    script = (
        f"left = map_parts(pow, 2, range(20), '{ADDRESS}'); next(left); ray.shutdown()\n"
        "try: next(left)\n"
        "except ValueError as error: print(error, ray.is_initialized())"
    )
    assert "was unfinished. False" in drive(script, tmp_path)


def test_a_killed_worker_changes_nothing(alone, nodes):
    def kill_a_worker():
        (worker,) = (p for p in nodes[1].children(True) if "_Actor" in " ".join(p.cmdline()))
        worker.kill()

    assert_same(fit_with_mishap(alone, kill_a_worker), alone)


def test_a_lost_driver_resumes_from_its_checkpoint(alone, command, cli, tmp_path):
    arguments = [*command, "--checkpoint", str(tmp_path / "progress")]
    script = (
        "import os, sys; from ulterior.cli.app import app; from ulterior.core.progress import *\n"
        "with watching(lambda p: p.detail.startswith('step 3,') and os.kill(os.getpid(), 9)):\n"
        "    app(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -signal.SIGKILL
    reached = ul.load(tmp_path / "progress").trace
    assert cli(*arguments, "--out", tmp_path / "fit").code == 0
    found = ul.load(tmp_path / "fit")
    assert_same(found, alone)
    assert (len(reached), found.trace[:4].tolist()) == (4, reached.tolist())


def test_a_lost_node_changes_nothing(alone, nodes):
    assert_same(fit_with_mishap(alone, lambda: kill(nodes[1])), alone)
