"""Training on Gymnasium's own environments, and the commands around it."""

import dataclasses
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import ulterior as ul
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


def test_ctrl_c_keeps_a_checkpoint_that_resumes_exactly(tmp_path):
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
    command = [sys.executable, "-m", "ulterior", *arguments, "--out", tmp_path / "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Training")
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
