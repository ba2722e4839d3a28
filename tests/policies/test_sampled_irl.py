"""Inverse RL from a simulator alone, against the exact fit and against hidden true rewards."""

import dataclasses
import re

import gymnasium as gym
import numpy as np
import pytest
from environments import Table, balance

import ulterior as ul
from ulterior import learn
from ulterior.imitate import sampled_irl

RNG = np.random.default_rng(0)
TRANSITIONS, FEATURES = RNG.dirichlet(np.full(6, 0.4), (6, 3)), RNG.normal(size=(6, 3, 2))
WEIGHTS, DISCOUNT = np.array([1.0, -0.6]), 0.9


def small_mdp(ending=0.0):
    """Return a simulator that pays nothing, and its MDP. Ending by chance is a lower discount."""

    def make():
        return gym.wrappers.TimeLimit(Table(TRANSITIONS, np.zeros((6, 3)), ending), 40)

    return make, ul.MDP(TRANSITIONS, FEATURES @ WEIGHTS, discount=DISCOUNT * (1 - ending))


def looked_up(states, actions, _):
    return dict(zip("ab", FEATURES[states, actions].T, strict=True))


def soft_episodes(make, mdp, count):
    return learn.collect_episodes(make, ul.soft_value_iteration(mdp).policy, count, seed=0)


def by_episode(episodes):
    rows = np.split(episodes.observations, episodes.offsets[1:-1])
    return [
        np.append(a, [b], axis=0) for a, b in zip(rows, episodes.last_observations, strict=True)
    ]


def swing_up(observation):
    cosine, sine, speed = observation
    if cosine > 0.9:
        return np.clip([-10 * sine - 2 * speed], -2, 2)
    return np.array([2.0 * np.sign(speed * (15 - 15 * cosine - speed**2 / 2))])


@pytest.fixture(scope="module")
def swing():
    """One episode, which starts low, without its actions."""
    shown = by_episode(learn.collect_episodes("Pendulum-v1", swing_up, 10, seed=0))
    return [min(shown, key=lambda episode: episode[0, 0])]


@pytest.fixture(scope="module")
def pendulum(swing):
    return sampled_irl("Pendulum-v1", swing, seed=0)


def score(env, policy, expert):
    rng = np.random.default_rng(0)
    policies = policy, expert, lambda _: rng.uniform(-2, 2, 1)
    ours, best, aimless = (learn.evaluate(env, each, 40, seed=1).mean for each in policies)
    return (ours - aimless) / (best - aimless)


@pytest.mark.parametrize("ending", [0.0, 0.05])
def test_on_a_small_mdp_the_weights_approach_the_exact_fits(ending):
    make, mdp = small_mdp(ending)
    shown = soft_episodes(make, mdp, 600)
    states, actions = (
        np.split(rows, shown.offsets[1:-1]) for rows in (shown.observations, shown.actions)
    )
    exact = ul.maxent_irl(mdp, FEATURES, ul.Demonstrations(states, actions))
    fit = sampled_irl(make, shown, looked_up, discount=DISCOUNT, steps=200_000, seed=0)
    assert fit.names == ("a", "b")
    np.testing.assert_allclose(fit.weights, exact.weights, atol=0.06)
    soft = ul.soft_value_iteration(mdp).policy.probabilities()
    np.testing.assert_allclose(fit.policy.action_probabilities(np.arange(6)), soft, atol=0.06)


def test_training_with_entropy_reaches_the_soft_optimum():
    make, mdp = small_mdp()

    def reward(states, actions, _):
        return FEATURES[states, actions] @ WEIGHTS

    trained = learn.train(
        make, reward=reward, entropy=0.5, discount=DISCOUNT, steps=150_000, seed=0
    )
    soft = ul.soft_value_iteration(mdp.replace(rewards=FEATURES @ WEIGHTS / 0.5)).policy
    found = trained.learner.action_probabilities(np.arange(6))
    np.testing.assert_allclose(found, soft.probabilities(), atol=0.08)


def test_one_demonstration_without_actions_is_imitated_and_it_stops_by_itself(pendulum):
    assert pendulum.converged
    assert pendulum.steps < 300_000
    assert score("Pendulum-v1", pendulum.policy, swing_up) > 0.9
    assert dict(zip(pendulum.names, pendulum.weights, strict=True))["x0"] > 0  # The height.


def test_the_saved_reward_teaches_where_the_actions_are_reversed(pendulum, tmp_path):
    def reversed_pendulum():
        env = gym.make("Pendulum-v1")
        return gym.wrappers.TransformAction(env, lambda action: -action, env.action_space)

    def expert(observation):
        return -swing_up(observation)

    pendulum.reward.save(tmp_path / "reward")
    fresh = learn.train(reversed_pendulum, reward=ul.load(tmp_path / "reward"), seed=0)
    assert score(reversed_pendulum, fresh.policy, expert) > 0.9
    assert score(reversed_pendulum, pendulum.policy, expert) < 0.3


def test_the_environments_reward_is_never_read(swing):
    def paying(change):
        return lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), change)

    changes = lambda reward: reward, lambda reward: -reward, lambda _: np.nan
    fits = [sampled_irl(paying(change), swing, steps=5000, seed=0) for change in changes]
    for fit in fits[1:]:
        np.testing.assert_array_equal(fit.weights, fits[0].weights)
        np.testing.assert_array_equal(fit.policy.parameters, fits[0].policy.parameters)


class Corridor(gym.Env):
    """Stepping right from cell 5 ends the episode."""

    observation_space, action_space = gym.spaces.Box(0, 6, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.cell = max(self.cell + 2 * action - 1, 0)
        return np.full(1, self.cell, np.float32), 0.0, self.cell == 6, False, {}


def corridor():
    return gym.wrappers.TimeLimit(Corridor(), 60)


@pytest.mark.parametrize(
    ("cells", "episodes", "length"),
    [
        (range(7), None, 6),
        ([0, 1, 2, 3, *[4, 5] * 28, 4], None, 60),
        ([0, 1, 2, 3, *[4, 3] * 8], "cut", 60),
    ],
    ids=["hurries out", "lingers by the exit", "was not watched to the end"],
)
def test_an_episodes_length_follows_the_expert_and_not_the_rewards_sign(cells, episodes, length):
    shown = np.array(cells, float)[:, None]
    fit = sampled_irl(corridor, [shown], episodes=episodes, steps=60_000, seed=0)
    fresh = learn.train(corridor, reward=fit.reward, steps=40_000, seed=0)
    for policy in (fit.policy, fresh.policy):
        lengths = learn.evaluate(corridor, policy, 50, seed=0).lengths
        assert lengths.mean() == pytest.approx(length, rel=0.2)


def test_a_reward_from_endless_episodes_does_not_make_ending_tempting(pendulum):
    def with_an_exit():
        class Exit(gym.Wrapper):
            def step(self, action):
                observation, reward, _, cut, info = self.env.step(action)
                return observation, reward, abs(observation[2]) > 7.9, cut, info

        return Exit(gym.make("Pendulum-v1"))

    fresh = learn.train(with_an_exit, reward=pendulum.reward, seed=0)
    assert learn.evaluate(with_an_exit, fresh.policy, 30, seed=0).lengths.mean() > 170


def test_equal_short_demonstrations_must_say_why_they_stop():
    shown = by_episode(learn.collect_episodes("CartPole-v1", balance, 3, seed=0))
    with pytest.raises(ul.InputError, match=r"has 49 steps.*--episodes cut or ended"):
        sampled_irl("CartPole-v1", [episode[:50] for episode in shown], seed=0)


def lake(size=4):
    return lambda: gym.make("FrozenLake-v1", is_slippery=False, map_name=f"{size}x{size}")


ACROSS = [([0, 4, 8, 9, 13, 14, 15], [1, 1, 2, 1, 2, 2])]


def test_a_goal_is_told_from_a_hole_by_the_policy_and_by_the_reward(tmp_path):
    fit = sampled_irl(lake(), ACROSS, seed=0)
    fit.reward.save(tmp_path / "reward")
    reward = ul.load(tmp_path / "reward")
    goal, hole = reward.at_endings(np.array([15, 5]))
    assert (goal, hole) == (0, pytest.approx(reward.ending_weight * np.log(3)))
    fresh = learn.train(lake(), reward=reward, steps=40_000, seed=0)
    for policy in (fit.policy, fresh.policy):
        assert learn.evaluate(lake(), policy, 100, seed=0).mean > 0.95


def test_a_policy_that_falls_at_once_is_further_from_the_expert_than_one_that_lasts():
    shown = learn.collect_episodes("CartPole-v1", balance, 1, seed=0)
    fit = sampled_irl("CartPole-v1", shown, steps=30_000, seed=0)
    assert learn.evaluate("CartPole-v1", fit.policy, 10, seed=0).mean > 475
    matching = fit.iteration.matching
    runs = [learn.collect_episodes("CartPole-v1", p, 5, seed=1) for p in (balance, lambda _: 0)]
    lasting, falling = (matching.size(matching.target - matching.mean_totals(r)) for r in runs)
    assert falling > np.log(500 / runs[1].lengths.mean()) > 3 * lasting


def test_a_reward_on_which_fresh_policies_stall_is_corrected(pendulum):
    # Moving costs so much that a new policy learns to hang still.
    stalling = np.array([2.0, 0, 0, -1.0, -2.5, -4.0, 0, 0])
    iterates = np.tile(stalling, (len(pendulum.iteration.iterates), 1))
    iteration = dataclasses.replace(pendulum.iteration, iterates=iterates)
    plain = dataclasses.replace(pendulum, iteration=iteration, correction=0.0, shortfall=None)
    before, after = (
        score(
            "Pendulum-v1",
            learn.train("Pendulum-v1", reward=fit.reward, steps=50_000, seed=0).policy,
            swing_up,
        )
        for fit in (plain, plain.resume())
    )
    assert before < 0 < 0.9 < after


def test_a_log_without_its_last_observation_has_not_ended():
    whole = by_episode(learn.collect_episodes("CartPole-v1", balance, 3, seed=0))
    fit = sampled_irl("CartPole-v1", [episode[:-1] for episode in whole], steps=1, seed=0)
    assert not fit.iteration.matching.ended.any()
    longer = sampled_irl("CartPole-v1", [np.vstack(whole)], steps=1, seed=0)
    assert "1,502 steps, and only the 500 within" in " ".join(longer.caveats())


def test_a_table_that_lacks_its_goal_says_so():
    table = {"state": ACROSS[0][0][:-1], "action": ACROSS[0][1], "terminated": [0] * 5 + [1]}
    with pytest.warns(ul.UlteriorWarning, match="in which an episode ended.*'next_state'"):
        ul.io.read_trajectories(table)


def test_categories_that_the_expert_never_met_have_lower_rewards():
    fit = sampled_irl(lake(), ACROSS, {"cell": "category(next_state)"}, steps=5000, seed=0)
    rewards = fit.reward(np.zeros(16, int), np.zeros(16, int), np.arange(16))
    assert rewards[[13, 14, 15]].min() > rewards[[1, 3, 5, 7]].max()


def test_rounding_in_a_number_that_the_expert_holds_still_changes_nothing():
    still = np.tile([1.0, 0.0, 0.0], (201, 1))
    noisy = still + 1e-7 * np.random.default_rng(0).normal(size=still.shape)
    fits = [sampled_irl("Pendulum-v1", [each], steps=1, seed=0) for each in (still, noisy)]
    np.testing.assert_allclose(fits[1].weights, fits[0].weights, atol=1e-3)


def test_without_a_time_limit_episodes_are_cut_at_a_few_times_the_experts():
    fit = sampled_irl("CliffWalking-v1", [[36, *range(24, 36), 47]], steps=2000, seed=0)
    assert fit.steps < 4000


def test_a_reward_is_refused_where_it_does_not_belong(pendulum):
    fit = sampled_irl(lake(), ACROSS, steps=1, seed=0)
    with pytest.raises(ul.InputError, match=r"reward is for observations of 16 states.* 64 states"):
        learn.train(lake(8), reward=fit.reward)
    with pytest.raises(ul.InputError, match=r"Use its \.reward"):
        learn.evaluate(lake(), fit.policy, reward=fit)
    training = learn.train("Pendulum-v1", reward=pendulum.reward, steps=1, seed=0)
    for other in (dataclasses.replace(pendulum.reward, weights=-pendulum.weights), looked_up):
        with pytest.raises(ul.InputError, match="began on another reward"):
            training.resume(reward=other)


@pytest.mark.parametrize("features", [None, "neural", ["x0", "next_x2**2"]])
def test_a_checkpoint_goes_on_to_the_result_of_one_run(features, swing, tmp_path):
    sampled_irl("Pendulum-v1", swing, features, steps=4000, checkpoint=tmp_path / "fit", seed=0)
    resumed = ul.load(tmp_path / "fit").resume(steps=4000)
    whole = sampled_irl("Pendulum-v1", swing, features, steps=8000, seed=0)
    np.testing.assert_array_equal(resumed.weights, whole.weights)
    np.testing.assert_array_equal(resumed.policy.parameters, whole.policy.parameters)


def test_a_network_reward_imitates(swing):
    fit = sampled_irl("Pendulum-v1", swing, "neural", steps=70_000, seed=0)
    assert score("Pendulum-v1", fit.policy, swing_up) > 0.9


def test_many_demonstrations_are_averaged_whole_and_sampled_for_a_network(swing, monkeypatch):
    monkeypatch.setattr("ulterior.imitate.sampled.matching._NUMBERS_IN_A_BLOCK", 10_000)
    shown = [swing[0] + shift for shift in np.linspace(-0.5, 0.5, 30)]  # 6,000 steps, in order.
    matching = sampled_irl("Pendulum-v1", shown, "neural", steps=1, seed=0).iteration.matching
    whole = matching.features(*matching.expert.transitions)
    assert matching.expert_means[:6] == pytest.approx(whole.mean(axis=0)[:6])
    errors = (matching.expert_means - whole.mean(axis=0)) / whole.std(axis=0) * 4096**0.5
    assert 0 < np.abs(errors[6:]).max() < 4


def test_the_mean_totals_are_the_mean_of_each_episodes():
    fit = sampled_irl("FrozenLake-v1", [[0, 4, 8, 9, 13, 14, 15]], steps=1, seed=0)
    matching = fit.iteration.matching
    episodes = learn.collect_episodes("FrozenLake-v1", fit.policy, 9, seed=0)
    rows = matching.standardised(episodes, matching.features(*episodes.transitions))
    expected = matching.totals(episodes, rows).mean(axis=0)
    assert expected[-2] > 0  # Some end in a hole.
    assert matching.mean_totals(episodes) == pytest.approx(expected)


@pytest.mark.parametrize("features", [None, "neural"])
def test_the_default_features_of_an_image_are_refused_before_any_step(features):
    camera = gym.Env()
    camera.observation_space = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    camera.action_space = gym.spaces.Discrete(2)
    with pytest.raises(ul.InputError, match="42,336 default features, and the limit is 4,096"):
        sampled_irl(camera, [], features)


def test_a_networks_step_follows_the_gradient_of_the_gap_in_reward(swing):
    features = sampled_irl("Pendulum-v1", swing, "neural", steps=1, seed=0).reward.features
    features = dataclasses.replace(features, adam=learn.Adam())
    rows, shares = swing[0][:20], RNG.normal(size=20)
    weights = RNG.normal(size=len(features.names))
    moved = features.ascended(features(None, None, rows), shares, weights)

    def gap(change):
        changed = dataclasses.replace(features, parameters=features.parameters + change)
        return shares @ changed(None, None, rows) @ weights

    direction = RNG.normal(size=len(features.parameters)) * 1e-3
    slope = 10 * moved.adam.mean @ direction * np.linalg.norm(weights)
    assert slope == pytest.approx((gap(direction) - gap(-direction)) / 2, rel=0.01)


def test_expressions_are_in_the_users_names_and_units():
    shown = learn.collect_episodes("Pendulum-v1", swing_up, 2, seed=0)
    features = {"height": "up", "spin": "1000 * next_speed**2", "effort": "abs(action)"}
    options = {"observation_names": ["up", "side", "speed"], "steps": 6000, "seed": 0}
    fit = sampled_irl("Pendulum-v1", shown, features, **options)
    columns = (
        shown.observations[:, 0],
        1000.0 * shown.next_observations[:, 2] ** 2,
        abs(shown.actions[:, 0]),
    )
    expected = fit.weights @ np.array(columns) + fit.reward.constant
    np.testing.assert_allclose(
        shown.rewarded_by(fit.reward).rewards, expected, rtol=1e-4, atol=1e-4
    )
    plain = sampled_irl("Pendulum-v1", shown, features | {"spin": "next_speed**2"}, **options)
    np.testing.assert_allclose(fit.weights * [1, 1000, 1], plain.weights, rtol=0.01)


def test_a_function_is_not_saved_and_can_be_given_again(tmp_path):
    make, mdp = small_mdp()
    fit = sampled_irl(make, soft_episodes(make, mdp, 5), looked_up, steps=2000, seed=0)
    fit.save(tmp_path / "fit")
    loaded = ul.load(tmp_path / "fit")
    assert loaded.summary() == fit.summary()
    with pytest.raises(ul.InputError, match="holds no Python function"):
        learn.train(make, reward=loaded.reward)
    steps = [0, 1], [2, 0], [1, 1]
    np.testing.assert_array_equal(
        loaded.reward.with_features(looked_up)(*steps), fit.reward(*steps)
    )
    again = loaded.resume(make, steps=1000, features=looked_up)
    np.testing.assert_array_equal(again.weights, fit.resume(make, steps=1000).weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["x3"]}, "uses 'x3'.*x0, x1 and x2"),
        ({"features": ["action**2"]}, "have no actions"),
        ({"features": [1, 2]}, "as expressions"),
        ({"features": lambda seen, *_: {"mean": seen.mean()}}, "feature 'mean' has shape"),
        ({"features": lambda *_: {}}, "gives no features"),
        ({"observation_names": ["a", "b"]}, "has 3 numbers"),
        ({"episodes": "short"}, "ended"),
        ({"entropy": 2}, "fixes the reward's units"),
    ],
)
def test_bad_input_is_named(options, message, swing):
    with pytest.raises(ul.InputError, match=message):
        sampled_irl("Pendulum-v1", swing, steps=1, seed=0, **options)


def test_an_expert_who_cannot_be_matched_gets_no_confident_answer():
    beyond = np.array([[0.0], *[[-50.0]] * 60])
    fit = sampled_irl(corridor, [beyond], policy="linear", steps=60_000, seed=0)
    assert not fit.converged
    assert "still unlike the expert's" in fit.summary()
    assert "A linear policy may be too simple" in fit.caveats()[0]


def test_the_trial_tells_a_reward_that_teaches_from_one_that_does_not(pendulum):
    assert pendulum.tested().trial.teaches
    iteration = dataclasses.replace(pendulum.iteration, iterates=-pendulum.iteration.iterates)
    assert (
        not dataclasses.replace(pendulum, iteration=iteration, correction=0.0)
        .tested(steps=20_000)
        .trial.teaches
    )


def test_a_trial_may_run_in_a_changed_environment(pendulum):
    heavy = learn.Recipe("Pendulum-v1", {"g": 100.0})  # No policy can lift it.
    trial = pendulum.tested(heavy, steps=1).trial
    assert (trial.fresh.recipe, trial.facts()["Options"]) == (heavy, "g=100.0")
    assert trial.closed["fitted"] < 0.5
    with pytest.raises(ul.InputError, match="reward is for observations"):
        pendulum.tested("CartPole-v1")


def test_the_finding_says_where_the_reward_is_highest_in_the_observations_units(pendulum):
    aims = re.findall(r"x(\d) near (-?\d+\.?\d*)", pendulum.finding())
    assert len(aims) == 3
    for at, value in aims:
        seen = np.zeros((2001, 3))
        seen[:, int(at)] = np.linspace(-2, 2, len(seen))
        best = seen[pendulum.reward(seen, None, seen).argmax(), int(at)]
        assert float(value) == pytest.approx(best, abs=0.06)


def test_the_commands_from_a_table_to_a_page(cli, tmp_path):
    shown = learn.collect_episodes("CartPole-v1", balance, 2, seed=0)
    table = np.column_stack([shown.episodes, shown.observations, shown.actions])
    log, out = tmp_path / "log.csv", tmp_path / "fit"
    np.savetxt(log, table, "%g", ",", header="episode,x,v,angle,spin,action", comments="")
    options = "--env", "CartPole-v1", "--features", "angle**2,drift=abs(x)", "--episodes", "cut"
    found = cli("irl", log, *options, "--steps", 30_000, "--out", out, "--json").json
    assert found["feature"] == ["angle**2", "drift"]
    assert found["weight"][0] < 0
    assert found["trial"]["policy"] == ["fitted", "fresh, on the reward", "clone", "random"]
    assert cli("evaluate", out, "--episodes", 10, "--json").json["mean_return"] > 400
    assert cli("irl", "--resume", out, "--steps", 1000, "--no-test", "--json").json["trial"] is None
    assert (
        cli("irl", "--resume", out, "--json").json["steps"] < found["steps"] + 5000
    )  # Only tests.
    assert cli("report", out, "--out", tmp_path / "page.html").code == 0
    assert "Does the reward teach the behaviour?" in (tmp_path / "page.html").read_text()
    run = tmp_path / "run"
    assert cli("train", "CartPole-v1", "--reward", out, "--steps", 30_000, "--out", run).code == 0
    assert cli("evaluate", run, "--episodes", 10, "--json").json["mean_return"] > 400
    short = "--option", "max_episode_steps=3"
    assert cli("irl", log, *options, *short, "--steps", 1, "--no-test", "--out", out).code == 0
    changed = "--option", "sutton_barto_reward=True"
    assert cli("train", "--reward", out, *changed, "--steps", 1, "--out", run).code == 0
    saved = ul.load(run)
    assert saved.recipe.options == {"max_episode_steps": 3, "sutton_barto_reward": True}
    expected = learn.evaluate(saved.recipe, saved.policy, 5, reward=saved.reward, seed=0).mean
    found = cli("evaluate", run, "--reward", out, "--episodes", 5, "--json").json
    assert found["mean_return"] == expected != 0
    assert "Name the simulator" in cli("irl", log).err
    assert "shape" in cli("train", "Pendulum-v1", "--reward", out).err
