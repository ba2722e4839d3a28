"""Episodes come out the same, bit for bit, however they are shared among processes."""

import os
import signal
import subprocess
import sys
import threading
import warnings
from dataclasses import fields

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box

from ulterior.learn import Recipe, collect_episodes, evaluate, sharing
from ulterior.learn.simulator import Simulator, simulating
from ulterior.model.policies.parametric import make_policy


def chaotic(fault=None):
    """Return an environment that magnifies any last bit. Its class is known to no other process."""
    home = os.getpid()

    class Chaotic(gym.Env):
        observation_space, action_space = Box(-1, 1, (17,), np.float64), Box(-1, 1, (3,))
        lock = threading.Lock() if fault == "unsendable" else None
        episodes = 0

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.episodes += 1
            self.state = self.np_random.uniform(-1, 1, 17)
            if fault == "remembers":
                self.state /= self.episodes
            if os.getpid() != home:
                assert not {"jax", "numba", "duckdb"} & sys.modules.keys()
                assert os.environ["OPENBLAS_NUM_THREADS"] == "1"
                if self.episodes > 2 and fault in ("raises", "warns", "dies"):  # Past its trial.
                    self.misbehave()
            return self.state, {}

        def misbehave(self):
            if fault == "raises":
                raise FloatingPointError("The simulator diverged.")
            if fault == "dies":
                os._exit(1)
            warnings.warn("The simulator is unsteady.", stacklevel=1)

        def step(self, action):
            self.state = np.sin(9 * self.state + action.sum())
            return self.state, float(self.state[0]) - 0.3, self.np_random.random() < 0.01, False, {}

    return Chaotic


def policy_for(env, family="neural"):
    policy = make_policy(env.observation_space, env.action_space, family, seed=0)
    return policy.with_parameters(np.random.default_rng(0).normal(0, 0.3, len(policy.parameters)))


def assert_same(ours, theirs):
    for field in fields(ours):
        np.testing.assert_array_equal(*(getattr(each, field.name) for each in (ours, theirs)))


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("family", ["linear", "neural"])
def test_an_episode_does_not_depend_on_those_beside_it(family, greedy):
    policy = policy_for(make := chaotic(), family)
    alone, together = (
        collect_episodes(env, policy, 35, seed=0, greedy=greedy) for env in (make(), make)
    )
    assert_same(alone, together)
    if greedy:
        assert alone.actions == pytest.approx(
            policy.act_batch(alone.observations, greedy=True), abs=1e-5
        )


@pytest.fixture
def registered(monkeypatch):
    """Return a function that registers an environment, which is then shared as soon as can be."""
    monkeypatch.setenv("ULTERIOR_THREADS", "2")
    for name, seconds in {"_BEFORE_STARTING": 0, "_LEAST_SHARE": 1e-9, "_SLOW_STEP": 0}.items():
        monkeypatch.setattr(sharing, name, seconds)
    monkeypatch.setattr(sharing, "_ROUNDS_BETWEEN_TRIES", 1)

    def register(make):
        spec = gym.envs.registration.EnvSpec("Chaotic-v0", make, max_episode_steps=150)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


def count_ready(simulator, policy):
    collect_episodes(simulator, policy, 4, seed=9)
    processes = simulator._sharing and simulator._sharing._processes
    return processes.count_ready(patience=120) if processes else 0


def workers():
    children = (child for child in psutil.Process().children() if child.status() != "zombie")
    return [child for child in children if "popen_loky" in " ".join(child.cmdline())]


def until_shared(simulator, policy):
    """Return 60 episodes, of which a worker took some. This process may well beat it to all."""
    for _ in range(200):
        found = collect_episodes(simulator, policy, 60, seed=0)
        if simulator.usage.episodes < 60:
            return found
    pytest.fail("No worker took an episode.")


@pytest.mark.parametrize("slow_step", [0, 1], ids=["shrinking parts", "even parts"])
def test_workers_give_the_same_episodes_and_end_with_the_job(registered, slow_step, monkeypatch):
    monkeypatch.setattr(sharing, "_SLOW_STEP", slow_step)
    policy, before = policy_for(make := chaotic()), workers()
    with simulating(id := registered(make)) as simulator:
        assert count_ready(simulator, policy) == 1
        shared, measured = until_shared(simulator, policy), evaluate(simulator, policy, 99, seed=1)
    assert workers() == before
    assert_same(shared, collect_episodes(Recipe(id).__call__, policy, 60, seed=0))
    assert_same(measured, evaluate(Recipe(id).__call__, policy, 99, seed=1))


@pytest.mark.parametrize("fault", ["unsendable", "remembers"])
def test_what_a_worker_cannot_repeat_stays_here(registered, fault):
    policy = policy_for(make := chaotic(fault))
    with simulating(registered(make)) as simulator:
        assert count_ready(simulator, policy) == 0
        assert simulator._sharing._processes.failed
        assert len(collect_episodes(simulator, policy, 5)) == simulator.usage.episodes == 5


def test_a_box2d_world_is_never_used_twice(registered):
    class Walker(chaotic("remembers")):
        world = type("b2World", (), {})()

    with simulating(registered(Walker)) as simulator:
        assert_same(*(collect_episodes(simulator, lambda s: s[:3], 3, seed=0) for _ in range(2)))


def test_nothing_is_started_where_it_would_lose_effects_or_crowd_others(registered, monkeypatch):
    policy, id = policy_for(make := chaotic()), registered(make)
    assert count_ready(Simulator(make), policy) == count_ready(Simulator(make()), policy) == 0
    assert count_ready(Simulator(id), lambda _: np.zeros(3)) == 0
    for name, value in {"ULTERIOR_THREADS": "1", "RAY_RAYLET_PID": "1"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert count_ready(Simulator(id), policy) == 0
    monkeypatch.setattr(sharing, "_BEFORE_STARTING", np.inf)
    assert count_ready(Simulator(id), policy) == 0


def test_a_workers_error_or_warning_reaches_the_caller(registered):
    policy = policy_for(chaotic())
    for fault, expected in {
        "raises": pytest.raises(FloatingPointError, match="diverged"),
        "warns": pytest.warns(UserWarning, match="unsteady"),
    }.items():
        with simulating(registered(chaotic(fault))) as simulator:
            assert count_ready(simulator, policy) == 1
            with expected:
                until_shared(simulator, policy)


def test_a_lost_workers_episodes_are_run_again(registered):
    policy, id = policy_for(make := chaotic("dies")), registered(make)
    expected = collect_episodes(Recipe(id).__call__, policy, 60, seed=0)
    with simulating(id) as simulator:
        assert count_ready(simulator, policy) == 1
        for _ in range(200):
            assert_same(collect_episodes(simulator, policy, 60, seed=0), expected)
            if simulator._sharing._processes.failed:
                break
        assert simulator._sharing._processes.failed


SCRIPT = """
import gymnasium as gym, ulterior as ul
from gymnasium.envs.classic_control import PendulumEnv
from ulterior.learn.simulator import simulating
from ulterior.model.policies.parametric import make_policy

class Mine(PendulumEnv):
    pass

gym.register("Mine-v0", "__main__:Mine", max_episode_steps=200)
try:
    with simulating("Mine-v0") as simulator:
        policy = make_policy(simulator.observation_space, simulator.action_space, "linear")
        said = False
        while True:
            ul.learn.collect_episodes(simulator, policy, 30)
            if not said and (said := bool(MOMENT)):
                print("now", flush=True)
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It signals a process group.")
@pytest.mark.parametrize(
    ("moment", "ending"),
    [
        ("simulator._sharing._processes", signal.SIGINT),
        ("simulator.usage.episodes < 30", signal.SIGINT),
        ("simulator.usage.episodes < 30", signal.SIGKILL),
    ],
    ids=["Ctrl-C while they start", "Ctrl-C while they work", "killed"],
)
def test_a_script_needs_no_guard_and_leaves_nothing_behind(moment, ending, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.replace("MOMENT", moment))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"ULTERIOR_THREADS": "2"}
    with subprocess.Popen(
        [sys.executable, script], env=environment, start_new_session=True, **pipes
    ) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        try:
            assert process.stdout.readline() == "now\n"
            assert psutil.Process(process.pid).children()
            (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
            said = process.communicate(timeout=60)  # The pipes close with the last of its children.
        finally:
            watchdog.cancel()
            process.kill()
    if ending == signal.SIGINT:
        assert said == ("stopped\n", "")
