"""Times Stable-Baselines3 to a target return. Runs in the peer's own environment."""

import json
import sys
import time
from typing import Any

started = time.perf_counter()

import torch  # noqa: E402
from sb3_contrib import TRPO  # noqa: E402
from stable_baselines3 import PPO  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize  # noqa: E402

from benchmarks.policies import workloads  # noqa: E402

# Copies of the environment, whether to normalise it, and the algorithm's arguments. The tuned TRPO
# settings are those that RL Baselines3 Zoo publishes for each environment.
SETTINGS: dict[str, tuple[int, bool, dict[str, Any]]] = {
    "ppo CartPole-v1": (
        8,
        False,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": 1e-3,
        },
    ),
    "trpo CartPole-v1": (
        2,
        False,
        {
            "n_steps": 512,
            "batch_size": 512,
            "cg_damping": 1e-3,
            "gae_lambda": 0.98,
            "n_critic_updates": 20,
        },
    ),
    "trpo Acrobot-v1": (2, True, {"n_steps": 1024}),
    "trpo Pendulum-v1": (
        2,
        False,
        {
            "n_steps": 1024,
            "gamma": 0.9,
            "n_critic_updates": 15,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
    ),
}


def build(name: str, env_id: str, seed: int) -> Any:
    copies, normalise, arguments = SETTINGS.get(f"{name} {env_id}", (1, False, {}))
    envs = make_vec_env(env_id, copies, seed=seed)
    kind = PPO if name == "ppo" else TRPO
    return kind("MlpPolicy", VecNormalize(envs) if normalise else envs, seed=seed, **arguments)


def solve(name: str, env_id: str, seed: int) -> dict[str, Any]:
    began = time.perf_counter()
    model, seconds, reached = build(name, env_id, seed), 0.0, False
    scaler = model.get_vec_normalize_env()

    def act(observations: Any) -> Any:
        scaled = scaler.normalize_obs(observations) if scaler else observations
        return model.predict(scaled, deterministic=True)[0]

    while not reached and model.num_timesteps < workloads.MOST_STEPS:
        model.learn(workloads.STEPS_BETWEEN_CHECKS, reset_num_timesteps=False)
        seconds += time.perf_counter() - began
        reached = workloads.mean_return(env_id, act, seed) >= workloads.TARGETS[env_id]
        began = time.perf_counter()
    return {"seconds": seconds, "steps": model.num_timesteps, "reached": reached}


if __name__ == "__main__":
    importing, (name, env_id) = time.perf_counter() - started, sys.argv[1:]
    torch.set_num_threads(1)  # Networks this small are slower on more.
    build(name, env_id, 99).learn(1)
    runs = [solve(name, env_id, seed) for seed in workloads.SEEDS]
    print(json.dumps({"importing": importing, "runs": runs}))
