"""Counting a model from a sampler or a log, and the guarantee that comes with its plan."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planning.oracles import from_moves, slippery_moves, small_mdps

import ulterior as ul
from ulterior.core.errors import ConvergenceWarning, InputError, TooLargeError
from ulterior.learn import draws_needed, model_based_rl, plan_from_counts
from ulterior.learn.model_based import sampling


def sampler_of(mdp, noise=0.0):
    """Draws in batches from a known model; with `noise`, rewards too, as their mean ± noise."""
    running = mdp.pair_transitions.toarray().cumsum(axis=1)

    def sampler(states, actions, rng):
        pairs = mdp.pairs.find(states, actions)
        reached = (running[pairs, :-1] <= rng.random((len(pairs), 1))).sum(axis=1)
        if not noise:
            return reached
        return reached, mdp.pair_rewards[pairs] + rng.choice([-noise, noise], len(pairs))

    return sampler


def learn(mdp, draws=None, noise=0.0, **options):
    if noise:
        limits = mdp.pair_rewards.min() - noise, mdp.pair_rewards.max() + noise
        options |= {"reward_range": limits, "available": np.isfinite(mdp.rewards)}
    else:
        options |= {"rewards": mdp.rewards}
    options |= {"discount": mdp.discount, "horizon": mdp.horizon, "terminal": mdp.terminal}
    sampler = sampler_of(mdp, noise)
    return model_based_rl(sampler, mdp.n_states, mdp.n_actions, draws, batched=True, **options)


def holds(learned, mdp):
    best, earned = ul.solve(mdp, 1e-8).values, ul.evaluate_policy(mdp, learned.policy).values
    inside = (learned.lower <= earned + 1e-7).all() and (best <= learned.upper + 1e-7).all()
    return inside and (best - earned).max() <= learned.epsilon + 1e-7


def river(**timing):
    """Swimming upstream often fails but pays 1 at the top; drifting down pays 0.1 at the bottom."""
    place = np.arange(5)[:, None, None]
    successors = np.clip(place + np.array([[-1, -1, -1], [-1, 0, 1]]), 0, 4)
    rewards = np.zeros((5, 2))
    rewards[0, 0], rewards[4, 1] = 0.1, 1
    return from_moves(successors, [0.1, 0.4, 0.5], rewards, **timing)


def test_the_model_is_the_shares_of_exactly_n_draws_of_each_pair(monkeypatch):
    monkeypatch.setattr(sampling, "_SINGLE_DRAWS_IN_A_PART", 7)  # Splits pairs across chunks.
    counts, earned = np.zeros((3, 2, 3)), np.zeros((3, 2))

    def sampler(state, action, rng):
        reached, reward = rng.integers(3), rng.random()
        counts[state, action, reached] += 1
        earned[state, action] += reward
        return reached, reward

    learned = model_based_rl(sampler, 3, 2, 50, discount=0.9, seed=0)
    assert (counts.sum(axis=2) == 50).all()
    assert learned.draws == 50
    np.testing.assert_allclose(learned.model.pair_transitions.toarray(), counts.reshape(6, 3) / 50)
    np.testing.assert_allclose(learned.model.rewards, earned / 50)
    by_hand = ul.solve(ul.MDP(counts / 50, earned / 50, discount=0.9))
    np.testing.assert_allclose(learned.values, by_hand.values, atol=1e-6)


@given(
    mdp=small_mdps(discounts=(0.0, 0.5, 0.9)).filter(lambda mdp: not mdp.terminal.all()),
    horizon=st.sampled_from([None, 4]),
    draws=st.sampled_from([1, 30, 1000]),
    seed=st.integers(0, 1000),
)
def test_the_guarantee_holds_on_random_models(mdp, horizon, draws, seed):
    mdp = mdp.replace(horizon=horizon)
    assert holds(learn(mdp, draws, delta=1e-3, seed=seed), mdp)
    unpaid = mdp.replace(pair_rewards=mdp.pair_rewards * ~mdp.terminal[mdp.pairs.states])
    assert holds(learn(unpaid, draws, noise=2.0, delta=1e-3, seed=seed), unpaid)


@pytest.mark.parametrize("timing", [{"discount": 0.8}, {"horizon": 6}])
def test_the_guarantee_holds_over_seeds(timing):
    mdp = river(**timing)
    plans = [learn(mdp, 200, noise=0.1, delta=0.1, seed=seed) for seed in range(60)]
    assert np.mean([holds(learned, mdp) for learned in plans]) >= 0.9


def test_the_guarantee_allows_for_a_disaster_that_was_never_drawn():
    risky = [[[0.99, 0.01], [1, 0]], [[0, 1], [0, 1]]]
    mdp = ul.MDP(risky, [[1, 0.95], [0, 0]], discount=0.95)
    fooled = [learn(mdp, 50, seed=seed) for seed in range(10)]
    assert any(learned.policy.act(0) == 0 for learned in fooled)
    assert ul.solve(mdp).policy.act(0) == 1
    assert all(holds(learned, mdp) for learned in fooled)


def test_epsilon_shrinks_as_the_root_of_the_draws_to_well_below_the_range_of_the_values():
    mdp = river(discount=0.9)
    epsilons = [learn(mdp, draws, seed=0).epsilon for draws in (6_250, 25_000, 100_000, 400_000)]
    for before, after in itertools.pairwise(epsilons):
        assert 1.9 < before / after < 2.3
    assert epsilons[-1] < np.ptp(ul.solve(mdp).values) / 10


@given(
    mdp=small_mdps(discounts=(0.0, 0.5), rewards=(0, 0, 0.3, 1)).filter(lambda m: not m.can_end),
    horizon=st.sampled_from([None, 3]),
)
def test_the_draws_needed_prove_their_epsilon(mdp, horizon):
    mdp = mdp.replace(horizon=horizon)
    sizes = {"n_states": mdp.n_states, "n_actions": mdp.n_actions, "reward_range": (-1, 2)}
    draws = draws_needed(1.5, **sizes, discount=mdp.discount, horizon=horizon)
    assert learn(mdp, draws, noise=1.0, seed=0).epsilon <= 1.5


def test_the_draws_needed_follow_the_formula():
    sizes = {"n_states": 100, "n_actions": 4}
    # With no future, only the rewards matter: Hoeffding's bound with a third of delta.
    assert draws_needed(0.1, **sizes, discount=0) == np.ceil(200 * np.log(6 * 400 / 0.05))
    usual = draws_needed(0.1, **sizes, discount=0.9)
    assert draws_needed(0.05, **sizes, discount=0.9) == pytest.approx(4 * usual)
    assert draws_needed(1, **sizes, discount=0.9, reward_range=(-5, 5)) == pytest.approx(usual)
    assert draws_needed(0.1, **sizes, discount=0.9, successors=3) < usual / 2


def test_asking_for_an_epsilon_stops_well_before_the_worst_case():
    mdp = river(discount=0.9)
    learned = learn(mdp, epsilon=1.0, seed=0)
    assert learned.epsilon <= 1
    assert holds(learned, mdp)
    assert learned.draws < draws_needed(1.0, n_states=5, n_actions=2, discount=0.9) / 4
    with pytest.warns(ConvergenceWarning, match="100 draws for each pair prove"):
        assert learn(mdp, 100, epsilon=1.0, seed=0).draws == 100


def test_the_same_seed_gives_the_same_plan():
    first, second, other = (learn(river(discount=0.9), 50, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.upper, second.upper)
    assert (first.values != other.values).any()


@pytest.mark.parametrize("batched", [False, True])
def test_states_may_be_tuples_and_actions_words(batched):
    cells = list(itertools.product(range(2), range(3)))

    def step(cell, move):
        return (min(cell[0] + (move == "down"), 1), min(cell[1] + (move == "right"), 2)), -1.0

    def steps(many, moves):
        return tuple(zip(*map(step, many, moves), strict=True))

    options = {"terminal": (1, 2), "start": (0, 0), "reward_range": (-1, 0), "batched": batched}
    sampler = steps if batched else step
    learned = model_based_rl(sampler, cells, ["down", "right"], 3, discount=1, **options)
    assert learned.values.tolist() == [-3, -2, -1, -2, -1, 0]
    assert learned.policy.act((0, 2)) == "down"
    assert learned.model.start[0] == 1
    assert learned.epsilon == np.inf
    assert "no number of draws" in learned.summary()


def test_a_sampler_may_end_the_episode():
    def sampler(state, action, rng):
        return (None, 1.0, True) if rng.random() < 0.5 else ("on", 1.0)

    learned = model_based_rl(sampler, ["on"], 1, 20_000, discount=0.9, seed=0)
    assert learned.lower[0] < 1 / (1 - 0.45) < learned.upper[0] < learned.lower[0] + 0.3


def test_a_plan_survives_saving(tmp_path):
    learned = learn(river(horizon=3), 20, noise=0.1, seed=0)
    learned.save(tmp_path / "plan.ult")
    assert ul.load(tmp_path / "plan.ult").summary() == learned.summary()


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (lambda s, a: s, {}, r"returned 0\. It must return \(next state, reward\)"),
        (lambda s, a: (s, 0.0), {"rewards": [0, 1]}, "next state alone"),
        (lambda s, a: (s + 1, 0.0), {}, "unknown next state 2 for state 1, action 0"),
        (lambda s, a: ([s], 0.0), {}, "no state"),
        (lambda s, a: (s, -3.0), {}, "state 0, action 0, the reward is -3.*reward_range"),
        (lambda s, a: (s, np.nan), {}, "the reward is nan"),
        (lambda s, a: (s, "high"), {}, "numbers"),
        (lambda s, a: (s[:1], 0 * s), {"batched": True}, r"shape \(1,\) and \(20,\) for 20 draws"),
        (lambda s, a: s, {"rewards": [0, np.nan]}, "state 1, action 0 is nan"),
        (lambda s, a: s, {"available": [[1, 1], [0, 0]]}, "state 1 has no action"),
        (lambda s, a: s, {"draws": None}, "Give draws"),
        (lambda s, a: s, {"delta": 1}, "delta is 1"),
        (lambda s, a: s, {"epsilon": 0.1, "discount": 1}, "no epsilon can be proved"),
        ([1], {}, "give a function"),
    ],
)
def test_bad_input_gets_one_clear_error(sampler, options, message):
    with pytest.raises(InputError, match=message):
        model_based_rl(sampler, 2, 2, **{"draws": 5, "discount": 0.9} | options)


def test_a_job_too_large_is_refused_before_any_draw():
    with pytest.raises(TooLargeError):
        model_based_rl(pytest.fail, 10**12, 10, 1, discount=0.9)


def logged(mdp, steps, seed):
    log = ul.simulate(
        mdp,
        np.full((mdp.n_states, mdp.n_actions), 1 / mdp.n_actions),
        steps // 20,
        steps=20,
        seed=seed,
    )
    return log, mdp.pair_rewards[mdp.pairs.find(log.states, log.actions)]


def test_the_guarantee_from_a_log_holds_and_shrinks():
    mdp, epsilons = river(discount=0.8), []
    for steps, seed in [(2000, seed) for seed in range(20)] + [(1_000_000, 0)]:
        log, rewards = logged(mdp, steps, seed)
        learned = plan_from_counts(ul.count_mdp(log, rewards=rewards, discount=0.8))
        assert holds(learned, mdp)
        epsilons.append(learned.epsilon)
    assert epsilons[-1] < min(epsilons[:-1]) / 4
    known = plan_from_counts(ul.count_mdp(log, discount=0.8), rewards=mdp.rewards)
    assert holds(known, mdp)
    assert known.epsilon < learned.epsilon


def test_a_log_allows_for_a_state_that_it_never_reached():
    log = ul.Demonstrations([[0] * 101], [[0] * 100])
    counted = ul.count_mdp(log, discount=0.9)
    learned = plan_from_counts(counted, rewards=[1], reward_range=(0, 1))
    # One log in eight looks like this if each step has a 2% chance of a trap that pays nothing.
    assert 0 < learned.lower[0] < 1 / (1 - 0.9 * 0.98)


def test_a_plan_from_a_table_says_what_was_never_tried(tmp_path):
    path = tmp_path / "steps.csv"
    rows = ["old,fix,new,-3", "old,run,old,-2", "new,run,new,0", "new,run,old,0"]
    path.write_text("\n".join(["state,action,next_state,reward", *rows * 50]))
    model, _ = ul.io.read_log(path, rewards="reward", discount=0.9, unseen_unavailable=True)
    with pytest.raises(InputError, match="reward_range"):
        plan_from_counts(model)
    learned = plan_from_counts(model, reward_range=(-3, 0))
    assert learned.policy.act("old") == "fix"
    assert learned.draws == 50
    assert "never takes 1 pair" in learned.summary()


def test_a_model_that_was_not_counted_is_refused():
    with pytest.raises(InputError, match="not counted"):
        plan_from_counts(from_moves(slippery_moves(2), 1 / 3, None, discount=0.9))
    log = ul.Demonstrations([[0, 1], [1, 0]], [[0], [0]], sampling_weights=[2, 5])
    with pytest.raises(InputError, match="weights"):
        plan_from_counts(ul.count_mdp(log, discount=0.9))
