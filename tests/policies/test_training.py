"""Training on Gymnasium's own environments, and the commands around it."""

import dataclasses
import itertools
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import ulterior as ul
from benchmarks.simulators.tasks import ENDLESS
from ulterior import learn


@pytest.mark.parametrize(
    ("algorithm", "env_id", "target"),
    [
        ("npg", "CartPole-v1", 475),
        ("npg", "Acrobot-v1", -100),
        ("npg", "Pendulum-v1", -250),
        ("reinforce", "CartPole-v1", 475),
        ("actor-critic", "CartPole-v1", 475),
    ],
)
def test_the_defaults_reach_the_target(algorithm, env_id, target):
    found = learn.train(env_id, algorithm, target_return=target, seed=0)
    assert found.reached
    env, total = gym.make(env_id), 0.0
    for episode in range(10):
        (observation, _), ended = env.reset(seed=episode), False
        while not ended:
            action = found.policy.act(observation, greedy=True)
            assert env.action_space.contains(action)
            observation, reward, *endings, _ = env.step(action)
            total, ended = total + reward, any(endings)
    assert total / 10 > target - 0.2 * abs(target)


@pytest.mark.parametrize("seed", range(5))
def test_training_past_success_does_not_return_a_worse_policy(seed):
    found = learn.train("CartPole-v1", seed=seed)
    assert learn.evaluate("CartPole-v1", found.policy, 30, seed=0).mean > 450


def test_the_defaults_balance_a_pole_whose_episodes_never_end_early():
    found = learn.train(ENDLESS, seed=0)
    assert learn.evaluate(ENDLESS, found.policy, 20, seed=0).mean >= 475


def test_the_defaults_deliver_from_every_start_of_taxi_within_its_masks():
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))

    class Checked(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    policy, env = learn.train(lambda: Checked(gym.make(taxi)), seed=0).policy, gym.make(taxi)
    rng, inner, checked = np.random.default_rng(0), env.unwrapped, Checked(env)
    starts = np.flatnonzero(inner.initial_state_distrib).tolist()
    assert len(starts) == 300
    for start, greedy in itertools.product(starts, [True, False]):
        checked.reset(seed=0)
        inner.s, delivered, cut = start, False, False
        while not (delivered or cut):
            action = policy.act(inner.s, greedy=greedy, seed=rng, mask=inner.action_mask(inner.s))
            _, _, delivered, cut, _ = checked.step(action)
        assert delivered, start


class LateCue(gym.Env):
    """In the last 100 of 1,000 steps, repeating the cue pays 1. Before, the reward is noise."""

    observation_space, action_space = gym.spaces.Box(0, 1, (5,)), gym.spaces.Discrete(4)

    def observe(self):
        self.lateness, self.cue = max(self.time - 899, 0) / 101, int(4 * self.np_random.random())
        return np.array([self.lateness, *np.eye(4)[self.cue]], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.cue) if self.lateness else self.np_random.normal(0, 0.05)
        self.time += 1
        return self.observe(), reward, self.time == 1000, False, {}


def test_a_reward_late_in_a_long_episode_is_learned_unless_decisions_are_discounted():
    def earned(**settings):
        policy = learn.train(LateCue, seed=0, **settings).policy
        return learn.evaluate(LateCue, policy, 10, seed=0).mean

    assert earned() > 90  # Guessing earns 25.
    assert earned(weighting="discounted") < 50


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic", "npg"])
def test_saving_half_way_changes_nothing(algorithm, tmp_path):
    learn.train("CartPole-v1", algorithm, steps=3000, seed=0).save(tmp_path / "half")
    resumed = ul.load(tmp_path / "half").resume(steps=3000)
    whole = learn.train("CartPole-v1", algorithm, steps=6000, seed=0)
    np.testing.assert_array_equal(resumed.learner.parameters, whole.learner.parameters)
    np.testing.assert_array_equal(resumed.policy.parameters, whole.policy.parameters)


def test_a_vector_environment_gives_whole_episodes_and_no_reset_steps():
    envs = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    found = learn.collect_episodes(envs, lambda observation: 0, 7, seed=0)
    assert (len(found), found.terminated.all(), set(found.rewards)) == (7, True, {1.0})
    assert np.abs(found.observations[found.offsets[:-1]]).max() <= 0.05


def test_ctrl_c_keeps_a_checkpoint_that_resumes_exactly(tmp_path, eager_to_log):
    arguments = [
        "train",
        "CartPole-v1",
        "--policy",
        "linear",
        "--steps",
        "100000000",
        "--seed",
        "0",
    ]
    command = [*eager_to_log, *arguments, "--out", tmp_path / "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "Training" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    stopped = ul.load(tmp_path / "run")
    assert (process.returncode, stopped.finished) == (130, False)
    again = learn.train("CartPole-v1", policy="linear", steps=stopped.steps, seed=0)
    np.testing.assert_array_equal(stopped.learner.parameters, again.learner.parameters)


def test_train_evaluate_and_report(cli, tmp_path):
    saved = tmp_path / "run"
    options = ["--policy", "linear", "--target-return", 200, "--seed", 0, "--json", "--out", saved]
    assert cli("train", "CartPole-v1", *options).json["reached"]
    found = cli("evaluate", saved, "--episodes", 30, "--json").json
    assert 200 < found["interval"][0] <= found["mean_return"] <= found["interval"][1]
    assert cli("report", saved, "--out", tmp_path / "run.html").code == 0
    assert cli("evaluate", saved, "Acrobot-v1").code == 1
    assert "CartPole" in cli("train", "CartPol-v1", "--out", tmp_path / "no").err


def test_without_jax_a_neural_policy_says_what_to_install():
    script = (
        "import sys; sys.modules['jax'] = None; from ulterior.cli.app import main\n"
        "main(['train', 'CartPole-v1', '--steps', '1', '--json'])\n"
        "main(['train', 'CartPole-v1', '--policy', 'neural'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert '"policy": "linear"' in done.stdout
    assert (done.returncode, "ulterior[neural]" in done.stderr) == (1, True)


def test_a_result_says_when_its_policy_is_not_the_last():
    trained = learn.train("CartPole-v1", policy="linear", steps=1, seed=0)
    steady, fallen = ([[900, 30, 400, 10], [900, 30, last, 10]] for last in (399, 100))
    assert not dataclasses.replace(trained, batches=np.array(steady)).caveats()
    assert "clearly worse" in dataclasses.replace(trained, batches=np.array(fallen)).caveats()[0]
