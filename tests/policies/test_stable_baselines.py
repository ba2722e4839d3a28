"""A Stable-Baselines3 model serves as it is. The later tests need the library itself."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from environments import balance
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import FrameStackObservation, TransformAction, TransformObservation

import ulterior as ul
from ulterior.learn import collect_episodes, evaluate

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))


class StandIn:
    """Balances the pole if deterministic, and otherwise pushes left. It was trained on 1 − x."""

    action_space = Discrete(2)

    def __init__(self):
        self.sizes = []

    def get_vec_normalize_env(self):
        return SimpleNamespace(normalize_obs=lambda batch: 1 - batch.astype(float))

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        self.sizes.append(len(observation))
        return balance(1 - observation) * deterministic, None


def in_parts():
    space = Dict(cart=Box(-np.inf, np.inf, (2,)), pole=Box(-np.inf, np.inf, (2,)))
    env = gym.make("CartPole-v1")
    return TransformObservation(env, lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def test_a_model_is_asked_in_batches_and_in_its_own_units():
    episodes = collect_episodes("CartPole-v1", model := StandIn(), 5, greedy=True, seed=0)
    assert (episodes.actions == balance(episodes.observations)).all()
    assert model.sizes == [5] * 500
    assert not collect_episodes("CartPole-v1", model, 5, seed=0).actions.any()
    found = ul.dagger("CartPole-v1", model, 60, rounds=2, policy="linear", greedy=True, seed=0)
    assert (found.examples.actions == balance(found.examples.observations)).all()
    assert model.sizes[-2:] == [30, 30]


def test_a_model_gets_a_dict_of_batches():
    class Model:
        def predict(self, observation, deterministic=False):
            return balance(np.hstack([observation["cart"], observation["pole"]])), None

    assert evaluate(in_parts, Model(), 3, seed=0).mean == 500


def test_a_maskable_model_gets_the_masks():
    class Model:
        def predict(self, observation, deterministic=False, action_masks=None):
            return action_masks.argmax(axis=1), None

    episodes = collect_episodes(TAXI, Model(), 3, seed=0)
    assert (episodes.actions == episodes.masks.argmax(axis=1)).all()
    asked, taxi = ul.dagger(TAXI, Model(), 30, seed=0).examples, gym.make(TAXI).unwrapped
    assert asked.actions.tolist() == [taxi.action_mask(s).argmax() for s in asked.observations]


def test_a_recurrent_model_keeps_each_episodes_state_or_is_refused():
    class Model:
        """Always pushes the way that the pole first leaned."""

        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            state = state or (observation[None, :, 2:3],)
            return (state[0][0, :, 0] > 0).astype(int), state

    episodes = collect_episodes("CartPole-v1", Model(), 40, seed=0)
    assert len(set(episodes.lengths)) > 1
    leaned = episodes.observations[episodes.offsets[:-1], 2] > 0
    assert (episodes.actions == leaned[episodes.episodes]).all()
    with pytest.raises(ul.InputError, match="recurrent"):
        ul.dagger("CartPole-v1", Model(), 10, policy="linear")


def test_a_q_network_explores_in_each_episode_by_itself():
    class Model:
        action_space, exploration_rate = Discrete(4), 0.4

        def predict(self, observation, deterministic=False):
            assert deterministic
            return np.ones(len(observation), int), None

    first, again = (collect_episodes("FrozenLake-v1", Model(), 600, seed=0) for _ in range(2))
    assert first.actions.tolist() == again.actions.tolist()
    shares = [0.1, 0.7, 0.1, 0.1]
    assert np.bincount(first.actions) / len(first.actions) == pytest.approx(shares, abs=0.03)
    mdp = ul.io.from_gymnasium("FrozenLake-v1", discount=0.9)
    expected = ul.evaluate_policy(mdp, np.tile(shares, (mdp.n_states, 1))).values
    assert ul.evaluate_policy(mdp, Model()).values == pytest.approx(expected)


def test_a_model_is_valued_on_a_bandits_log():
    rng = np.random.default_rng(0)
    contexts, arms = rng.normal(size=(200, 4)), rng.integers(2, size=200)
    log = ul.bandits.Log.of(arms, arms == balance(contexts), np.full(200, 0.5), contexts=contexts)
    found, expected = (ul.bandits.evaluate(log, policy) for policy in (StandIn(), balance))
    assert found.importance_weighted == expected.importance_weighted


@pytest.fixture
def sb3():
    return pytest.importorskip("stable_baselines3")


@pytest.fixture
def contrib():
    return pytest.importorskip("sb3_contrib")


def switches():
    return TransformAction(gym.make("CartPole-v1"), lambda on: int(on[0] ^ on[1]), MultiBinary(2))


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        ("PPO", lambda: gym.make("CartPole-v1")),
        ("PPO", in_parts),
        ("PPO", switches),
        ("A2C", lambda: gym.make("FrozenLake-v1")),
        ("SAC", lambda: gym.make("Pendulum-v1")),
        ("DQN", lambda: gym.make("CartPole-v1")),
    ],
)
def test_real_models_act_as_they_predict_and_repeatably(sb3, algorithm, make):
    import torch

    kind = "MultiInputPolicy" if make is in_parts else "MlpPolicy"
    model = getattr(sb3, algorithm)(kind, make(), seed=0, device="cpu")
    episodes = collect_episodes(make, model, 3, greedy=True, seed=0)
    expected = [model.predict(seen, deterministic=True)[0] for seen in episodes.observations]
    assert episodes.actions == pytest.approx(np.array(expected), abs=1e-5)
    before = torch.get_rng_state()
    first, again = (collect_episodes(make, each, 3, seed=0) for each in (model, model.policy))
    assert first.actions.tolist() == again.actions.tolist()
    assert algorithm == "DQN" or first.actions.tolist() != episodes.actions.tolist()
    assert torch.equal(before, torch.get_rng_state())
    assert ul.dagger(make, model, 20, rounds=2, policy="linear", seed=0).n_labels == 20


def test_a_real_models_normaliser_is_applied_or_missed(sb3, tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = sb3.PPO("MlpPolicy", envs, n_steps=64, seed=0, device="cpu").learn(64)
    episodes = collect_episodes("Pendulum-v1", model, 2, greedy=True, seed=0)
    expected, _ = model.predict(envs.normalize_obs(episodes.observations), deterministic=True)
    assert episodes.actions == pytest.approx(expected, abs=1e-6)
    model.save(tmp_path / "model")
    with pytest.warns(ul.UlteriorWarning, match="VecNormalize"):
        evaluate("Pendulum-v1", sb3.PPO.load(tmp_path / "model", device="cpu"), 2)
    stacked = sb3.PPO("MlpPolicy", FrameStackObservation(gym.make("Pendulum-v1"), 4), device="cpu")
    with pytest.raises(ul.InputError, match="stack of frames"):
        evaluate("Pendulum-v1", stacked, 2)


def test_a_real_models_probabilities_serve_exact_evaluation(sb3, contrib):
    mdp = ul.io.from_gymnasium("FrozenLake-v1", discount=0.9)
    for kind in (sb3.PPO, contrib.MaskablePPO):
        model = kind("MlpPolicy", "FrozenLake-v1", seed=0, device="cpu")
        model.policy.action_net.weight.data.zero_()
        model.policy.action_net.bias.data[1] = np.log(7)
        expected = ul.evaluate_policy(mdp, np.tile([0.1, 0.7, 0.1, 0.1], (mdp.n_states, 1))).values
        assert ul.evaluate_policy(mdp, model).values == pytest.approx(expected, rel=1e-5)


def test_real_maskable_and_recurrent_models(contrib):
    maskable = contrib.MaskablePPO("MlpPolicy", TAXI, seed=0, device="cpu")
    assert collect_episodes(TAXI, maskable, 3, seed=0).rewards.min() == -1
    model = contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu")
    episodes, state = collect_episodes("CartPole-v1", model, 6, greedy=True, seed=0), None
    for seen, taken, time in zip(
        episodes.observations, episodes.actions, episodes.times, strict=True
    ):
        action, state = model.predict(seen, state if time else None, deterministic=True)
        assert action == taken
