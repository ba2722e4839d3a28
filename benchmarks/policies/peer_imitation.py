"""Times imitation's cloning and DAgger with a scripted expert. Runs in the peer's environment."""

import json
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
from imitation.algorithms import bc, dagger
from imitation.data import types
from imitation.policies.base import NonTrainablePolicy
from imitation.util import logger, util

from benchmarks.policies import workloads

MOST_EPOCHS = 10
QUIET = {"progress_bar": False, "log_interval": 10**9}


class Expert(NonTrainablePolicy):
    def _choose_action(self, observation: Any) -> Any:
        return workloads.balance(observation)


def prepare(seed: int, folder: str) -> tuple[Any, Any]:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    envs = util.make_vec_env("CartPole-v1", rng=rng, n_envs=1)
    return envs, {"rng": rng, "custom_logger": logger.configure(folder, [])}


def cloning(seed: int, folder: str) -> dict[str, float]:
    envs, shared = prepare(seed, folder)
    seen, taken = workloads.demonstrations(seed)
    infos, dones = np.array([{}] * len(seen)), np.zeros(len(seen), bool)
    data = types.Transitions(obs=seen, acts=taken, infos=infos, next_obs=seen, dones=dones)
    spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}
    began, seconds = time.perf_counter(), 0.0
    trainer = bc.BC(**spaces, demonstrations=data, **shared)
    for _ in range(MOST_EPOCHS):  # It is given no more epochs than it needs to balance the pole.
        trainer.train(n_epochs=1, **QUIET)
        seconds += time.perf_counter() - began
        result = judged(trainer.policy, seconds, len(seen), seed)
        if result["return"] >= workloads.TARGETS["CartPole-v1"]:
            break
        began = time.perf_counter()
    return result


def aggregation(seed: int, folder: str) -> dict[str, float]:
    envs, shared = prepare(seed, folder)
    spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}
    began = time.perf_counter()
    trainer = dagger.SimpleDAggerTrainer(
        venv=envs,
        scratch_dir=folder,
        expert_policy=Expert(**spaces),
        bc_trainer=bc.BC(**spaces, **shared),
        **shared,
    )
    # Rounds of one episode: by default a round takes three, and overshoots the 2,000 labels.
    quiet = {**QUIET, "log_rollouts_venv": None}
    trainer.train(2000, rollout_round_min_episodes=1, bc_train_kwargs=quiet)
    seconds = time.perf_counter() - began
    return judged(trainer.policy, seconds, sum(map(len, trainer._all_demos)), seed)


def judged(policy: Any, seconds: float, labels: int, seed: int) -> dict[str, float]:
    def act(observations: Any) -> Any:
        return policy.predict(observations, deterministic=True)[0]

    score = workloads.mean_return("CartPole-v1", act, seed)
    return {"seconds": seconds, "labels": labels, "return": score}


if __name__ == "__main__":
    torch.set_num_threads(1)  # Networks this small are slower on more.
    case, runs = {"cloning": cloning, "dagger": aggregation}[sys.argv[1]], []
    for seed in (99, *workloads.SEEDS):  # The first run only warms up.
        with tempfile.TemporaryDirectory() as folder:
            runs.append(case(seed, folder))
    print(json.dumps(runs[1:]))
