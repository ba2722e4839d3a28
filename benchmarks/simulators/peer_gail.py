"""Times imitation's GAIL to a return, on every demonstration. Runs in the peer's environment."""

import json
import sys
import tempfile
import time

import numpy as np
import seals  # noqa: F401
import torch
from imitation.algorithms.adversarial.gail import GAIL
from imitation.data import types
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util import logger, networks, util
from stable_baselines3 import PPO

from benchmarks.policies.workloads import mean_return

MOST_STEPS = 700_000
SETTINGS = {
    "seals/CartPole-v0": {"gamma": 0.95, "learning_rate": 4e-4},
    "Pendulum-v1": {"gamma": 0.9, "learning_rate": 1e-3, "n_steps": 512},
}


def demonstrations(path: str) -> list[types.Trajectory]:
    file = np.load(path)
    ends = file["indices"]
    seen, taken = (
        np.split(file["obs"], ends + 1 + np.arange(len(ends))),
        np.split(file["acts"], ends),
    )
    return [types.Trajectory(*pair, None, True) for pair in zip(seen, taken, strict=True)]


def solve(env_id: str, path: str, target: float, seed: int, folder: str) -> dict[str, float]:
    began, seconds, steps, reached = time.perf_counter(), 0.0, 0, False
    envs = util.make_vec_env(env_id, rng=np.random.default_rng(seed), n_envs=8)
    ppo = PPO(
        "MlpPolicy", envs, batch_size=64, ent_coef=0, n_epochs=5, seed=seed, **SETTINGS[env_id]
    )
    spaces = envs.observation_space, envs.action_space
    gail = GAIL(
        demonstrations=demonstrations(path),
        demo_batch_size=1024,
        gen_replay_buffer_capacity=512,
        n_disc_updates_per_round=8,
        venv=envs,
        gen_algo=ppo,
        reward_net=BasicRewardNet(*spaces, normalize_input_layer=networks.RunningNorm),
        allow_variable_horizon=True,
        log_dir=folder,
        custom_logger=logger.configure(folder, []),
    )
    while not reached and steps < MOST_STEPS:
        gail.train(16_384)
        seconds, steps = seconds + time.perf_counter() - began, steps + 16_384
        found = mean_return(env_id, lambda seen: ppo.predict(seen, deterministic=True)[0], seed, 50)
        reached, began = found >= target, time.perf_counter()
    return {"seconds": seconds, "steps": steps, "reached": reached}


if __name__ == "__main__":
    torch.set_num_threads(1)  # Networks this small are slower on more.
    env_id, path, target, n_seeds = sys.argv[1:]
    runs = []
    for seed in range(int(n_seeds)):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(solve(env_id, path, float(target), seed, folder))
    print(json.dumps(runs))
