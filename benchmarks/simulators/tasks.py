"""The environments, their changed twins, and each one's expert."""

from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

import ulterior as ul
from benchmarks.harness import PEERS, real_data

ENDLESS = "EndlessCartPole-v0"
FILES = {"Pendulum-v1": "pendulum_0_final", ENDLESS: "cartpole_0_final"}
FILES["HalfCheetah-v5"] = "half_cheetah"
EXPERT_STEPS = {"Hopper-v5": 1_000_000, "Acrobot-v1": 200_000, "InvertedDoublePendulum-v5": 400_000}
HEAVIER = 1.5


class EndlessCartPole(CartPoleEnv):
    """Pays 1 while the pole is up and the cart in view, and never ends early, as in seals."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def step(self, action: Any) -> Any:
        self.steps_beyond_terminated = None
        super().step(action)
        self.state[2] = (self.state[2] + np.pi) % (2 * np.pi) - np.pi
        x, _, angle, _ = np.abs(self.state)
        is_up = x < self.x_threshold and angle < self.theta_threshold_radians
        return self.state.astype(np.float32), float(is_up), False, False, {}


def changed_twin(original: str) -> gym.Env[Any, Any]:
    """Return the environment with every action reversed, and the pole or every body heavier."""
    env: Any = gym.make(original, disable_env_checker=True).unwrapped
    if original == ENDLESS:
        env.masspole *= HEAVIER
        env.total_mass = env.masspole + env.masscart
        env.polemass_length = env.masspole * env.length
        return gym.wrappers.TransformAction(env, lambda action: 1 - action, env.action_space)
    if original == "Pendulum-v1":
        env.m *= HEAVIER
    else:
        env.model.body_mass[:] *= HEAVIER
        env.model.body_inertia[:] *= HEAVIER
    return gym.wrappers.TransformAction(env, np.negative, env.action_space)


gym.register(ENDLESS, f"{__name__}:EndlessCartPole", max_episode_steps=500)
for _id in (*FILES, "Hopper-v5"):
    _limit, _arguments = gym.spec(_id).max_episode_steps, {"original": _id}
    gym.register(
        f"Changed{_id}", f"{__name__}:changed_twin", max_episode_steps=_limit, kwargs=_arguments
    )


class Expert(NamedTuple):
    shown: ul.imitate.Trajectories
    mean_return: float

    def observations(self, episode: int) -> list[Any]:
        """Return one episode, without its actions or any word of how it ended."""
        one = self.shown.select([episode])
        return [np.vstack([one.observations, one.last_observations])]


@cache
def expert_of(env_id: str) -> Expert:
    """Return a file's demonstrations, or simulated ones by a policy that `train` found."""
    if env_id in FILES:
        path = (real_data() or exit()) / "demonstrations" / f"{FILES[env_id]}.npz"
        shown = ul.io.read_trajectories(path)
        return Expert(shown, float(np.load(path)["rews"].sum() / len(shown)))
    if not (saved := PEERS / f"{env_id}.expert").exists():
        steps = EXPERT_STEPS[env_id]
        rough = ul.learn.train(env_id, steps=steps, seed=0).policy
        gentle = {"kl_radius": 0.005, "batch_steps": 12_000, "discount": 0.995, "trace": 0.95}
        polished = ul.learn.train(
            env_id, policy=rough, steps=steps * 7 // 10, exploration=0, seed=0, **gentle
        )
        PEERS.mkdir(exist_ok=True)
        polished.policy.save(saved)
    played = ul.learn.collect_episodes(env_id, ul.load(saved), 20, greedy=True, seed=0)
    env = gym.make(env_id)
    shown = ul.imitate.Trajectories.of(played, env.observation_space, env.action_space)
    return Expert(shown, float(played.returns.mean()))


def mean_return(env_id: str, policy: Any) -> float:
    """Return the true mean return of the policy's most probable actions, over fresh episodes."""
    episodes = 200 if env_id.endswith("Pendulum-v1") else 20
    return ul.learn.evaluate(env_id, policy, episodes, greedy=True, seed=10**6).mean


@cache
def random_return(env_id: str) -> float:
    space = gym.make(env_id).action_space
    space.seed(0)
    return mean_return(env_id, lambda _: space.sample())


def score(env_id: str, policy: Any, best: float | None = None) -> float:
    """Return 0 for a random policy, and 1 for the return `best`, by default the expert's."""
    best = expert_of(env_id).mean_return if best is None else best
    return (mean_return(env_id, policy) - random_return(env_id)) / (best - random_return(env_id))
