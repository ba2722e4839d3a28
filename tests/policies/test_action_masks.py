"""Our policies never take an action that the environment forbids, however it says so."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.vector import DictInfoToList

import ulterior as ul
from ulterior.learn import collect_episodes, evaluate
from ulterior.model.policies.parametric import make_policy

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))


class Strict(gym.Env):
    """State s forbids the action s − 1, and raises if it is taken. Its last mask allows nothing."""

    observation_space, action_space = Discrete(3), Discrete(3, start=-1)

    def __init__(self, form="info"):
        self.form = form
        if form == "method":
            self.action_masks = self.mask

    def mask(self):
        assert self.left or self.form == "info"
        return (np.arange(3) != self.state).astype(np.int8) * bool(self.left)

    def observe(self):
        self.state = int(self.np_random.integers(3))
        return self.state, {"action_mask": self.mask()} if self.form == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 6))
        return self.observe()

    def step(self, action):
        assert action + 1 != self.state
        self.left -= 1
        state, info = self.observe()
        return state, float(action), not self.left, False, info


def uniform(env=Strict, family="tabular"):
    return make_policy(env.observation_space, env.action_space, family)


def wrapped(form):
    return TimeLimit(Strict(form), 9)


def copies(mode, form):
    return SyncVectorEnv([partial(wrapped, form)] * 4, autoreset_mode=mode)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("form", ["info", "method"])
@pytest.mark.parametrize("make", [wrapped, *(partial(copies, mode) for mode in AutoresetMode)])
def test_episodes_keep_to_the_masks_and_record_them(make, form, greedy):
    episodes = collect_episodes(partial(make, form), uniform(), 50, seed=0, greedy=greedy)
    assert (episodes.masks == (np.arange(3) != episodes.observations[:, None])).all()
    assert episodes.masks[np.arange(len(episodes.draws)), episodes.draws].all()


@pytest.mark.parametrize("form", ["info", "method"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_list_of_infos_says_the_same_as_a_dict(mode, form):
    envs = copies(mode, form), DictInfoToList(copies(mode, form))
    plain, listed = (collect_episodes(each, uniform(), 20, seed=0) for each in envs)
    for name in ("observations", "actions", "last_observations", "masks"):
        np.testing.assert_array_equal(getattr(listed, name), getattr(plain, name))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_copies_in_other_processes_are_asked_for_their_masks():
    envs = AsyncVectorEnv([partial(wrapped, "method")] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    episodes = collect_episodes(envs, uniform(), 9, seed=0)
    envs.close()
    assert (episodes.masks == (np.arange(3) != episodes.observations[:, None])).all()


@pytest.mark.parametrize("form", ["info", "method"])
def test_training_takes_no_forbidden_action(form):
    policy = ul.learn.train(partial(Strict, form), steps=3000, seed=0).policy
    best = policy.act_batch([0, 1, 2], greedy=True, masks=~np.eye(3, dtype=bool))
    assert best.tolist() == [1, 1, 0]


def test_taxi_is_never_fined_under_any_kind_of_policy(tmp_path):
    env = gym.make(TAXI)
    pairs = ul.io.from_gymnasium(TAXI, discount=0.9).pairs
    for policy in (uniform(env), uniform(env).over_pairs(pairs)):
        episodes = collect_episodes(TAXI, policy, 3, seed=0)
        assert episodes.rewards.min() == -1
    episodes.save(tmp_path / "episodes")
    expected = [env.unwrapped.action_mask(state) for state in episodes.observations]
    assert (ul.load(tmp_path / "episodes").masks == expected).all()
    assert evaluate(TAXI, lambda _: 5, 2, seed=0).mean == -2000  # A function is not overruled.
    assert collect_episodes("CartPole-v1", lambda _: 0, 2).masks is None


@pytest.mark.parametrize("family", ["tabular", "linear", "neural"])
def test_a_masked_policy_is_the_softmax_over_what_is_allowed(family):
    policy, rng = uniform(family=family), np.random.default_rng(0)
    policy, other = (policy.with_parameters(rng.normal(size=len(policy.parameters))) for _ in "ab")
    states, masks = np.arange(3), ~np.eye(3, dtype=bool)
    ours, theirs = (each.action_probabilities(states) * masks for each in (policy, other))
    ours, theirs = (table / table.sum(axis=1, keepdims=True) for table in (ours, theirs))
    found = policy.action_probabilities(states, masks=masks)
    assert found == pytest.approx(ours)
    assert not found.diagonal().any()
    old, new = (each.outputs(policy.inputs(states), masks) for each in (policy, other))
    divergence = (ours[masks] * np.log(ours[masks] / theirs[masks])).reshape(3, 2).sum(axis=1)
    assert policy.distribution.divergence(old, new) == pytest.approx(divergence)
    _, score = policy.distribution.log_likelihood(old, np.array([1, 2, 0]))
    assert score == pytest.approx(np.eye(3)[[1, 2, 0]] - ours)
    assert not policy.distribution.fisher(old)(rng.normal(size=(3, 3))).diagonal().any()
    assert {policy.act(0, mask=[0, 0, 1], seed=seed) for seed in range(9)} == {1}


class Fixed(gym.Env):
    observation_space = Discrete(1)

    def __init__(self, space, mask):
        self.action_space, self.mask = space, mask

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": self.mask}

    def step(self, action):
        return 0, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("space", "mask", "values"),
    [
        (MultiDiscrete([2, 3], start=[5, 0]), [0, 1, 1, 0, 1], [[6], [0, 2]]),
        (MultiDiscrete([2, 3]), (np.int8([1, 1]), np.int8([0, 1, 1])), [[0, 1], [1, 2]]),
        (MultiDiscrete([2, 2]), np.array([[1, 0], [1, 1]]), [[0], [0, 1]]),
        (MultiBinary(3), [1, 0, 0, 1, 1, 1], [[0], [1], [0, 1]]),
    ],
)
def test_each_component_of_an_action_keeps_to_its_own_mask(space, mask, values):
    env, expected = Fixed(space, mask), set(itertools.product(*values))
    episodes = collect_episodes(env, policy := uniform(env), 60, seed=0)
    assert set(map(tuple, episodes.actions)) == expected
    assert set(map(tuple, policy.act_batch([0] * 60, masks=[mask] * 60, seed=0))) == expected
    labelled = ul.dagger(env, policy, 40, rounds=1, seed=0).examples
    assert set(map(tuple, labelled.actions)) == expected
    scripted = collect_episodes(env, lambda _: np.array(min(expected)), 2)
    assert scripted.masks[[0, 1], scripted.draws].all()
    assert (scripted.masks == episodes.masks[:2]).all()


def test_flags_that_could_mean_two_things_are_read_as_sb3_does_or_refused():
    env = Fixed(MultiDiscrete([2, 2]), [0, 1, 1, 0])
    assert collect_episodes(env, uniform(env), 9).actions.tolist() == [[1, 0]] * 9
    with pytest.raises(ul.InputError, match="a mask for each component"):
        uniform(env).act(0, mask=env.mask)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0, 0, 0], "allows no action"),
        ([1, 1], "each of the 3 actions"),
        ("all", "each of the 3 actions"),
        ([0, -np.inf, 0], "1 or True"),
    ],
)
def test_a_faulty_mask_is_named(mask, message):
    env = Fixed(Discrete(3), mask)
    with pytest.raises(ul.InputError, match=message):
        collect_episodes(env, uniform(env), 1)
    with pytest.raises(ul.InputError, match=message):
        uniform(env).act(0, mask=mask)


class Unseen(Fixed):
    """The last action is allowed in one episode of four, and the observation does not show it."""

    def __init__(self):
        self.action_space = Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super(Fixed, self).reset(seed=seed)
        return 0, {"action_mask": [0, 1, 1, self.np_random.random() < 0.25]}


@pytest.mark.parametrize("family", ["tabular", "linear"])
@pytest.mark.parametrize("env", [None, Unseen])
def test_a_clone_learns_what_was_preferred_and_not_what_was_offered(family, env):
    expert = uniform(Unseen()).with_parameters(np.log([1, 0.1, 0.2, 0.7]))
    episodes = collect_episodes(Unseen, expert, 3000, seed=0)
    clone = ul.behavior_cloning(episodes, policy=family, env=env, seed=0).policy
    chances = clone.action_probabilities([0])[0, -3:]
    assert chances / chances.sum() == pytest.approx([0.1, 0.2, 0.7], abs=0.04)
    again = collect_episodes(Unseen, clone, 200, seed=1)
    assert again.masks[np.arange(200), again.draws].all()


@pytest.mark.parametrize("learner", ["tabular", "linear", "estimator"])
def test_daggers_learner_and_expert_keep_to_the_masks(learner, tmp_path):
    from sklearn.tree import DecisionTreeClassifier

    policy = DecisionTreeClassifier() if learner == "estimator" else learner
    expert, file = uniform().with_parameters(np.tile([0.0, 1, 2], 3)), tmp_path / "labels"
    options = {"policy": policy, "checkpoint": file}
    found = ul.dagger(Strict, expert, 60, rounds=3, greedy=True, seed=0, **options)
    assert (found.examples.actions == (found.examples.observations < 2)).all()
    session = ul.imitate.DAgger(Strict, **options)
    states = session.ask(5)
    session.tell([None, 1])
    assert (session.masks == (np.arange(3) != states[2:, None])).all()
    session.tell([1, 1, 1])  # An expert may break a mask, and the learner still does not.
    assert np.isfinite(evaluate(Strict, session.policy, 30, seed=0).mean)
