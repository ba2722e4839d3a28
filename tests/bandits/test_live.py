"""Running an experiment: arms that come and go, late rewards, threads and saved files."""

import copy
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulterior as ul
from ulterior import bandits

KINDS = {
    "explore-then-commit": partial(bandits.ExploreThenCommit, n_explore=10),
    "ucb": partial(bandits.UCB, horizon=1000),
    "kl-ucb": bandits.KLUCB,
    "thompson": bandits.ThompsonSampling,
    "contextual-explore-then-commit": partial(bandits.ContextualExploreThenCommit, n_explore=40),
    "epsilon-greedy": bandits.EpsilonGreedy,
    "linucb": bandits.LinUCB,
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
CONTEXT = [0.5, -1.0]


def play(bandit, rewards, rounds):
    chosen = []
    for _ in range(rounds):
        chosen.append(arm := bandit.choose(CONTEXT))
        bandit.update(arm, rewards[arm])
    return chosen


@every_kind
def test_an_arm_added_later_is_tried_and_can_win(kind):
    bandit, rewards = kind(["a", "b"], seed=0), {"a": 0.2, "b": 0.4, "new": 1.0}
    play(bandit, rewards, 300)
    bandit.add_arm("new")
    assert Counter(play(bandit, rewards, 400)[-100:])["new"] > 70


@every_kind
def test_a_retired_arm_is_not_chosen_but_its_late_reward_counts(kind):
    bandit = kind(3, log=True, seed=0)
    late = bandit.decide(CONTEXT)
    bandit.retire_arm(late.arm)
    assert late.arm not in play(bandit, [0.5] * 3, 200)
    bandit.update(late, 1.0)
    assert bandit.log().rewards[0] == 1
    bandit.add_arm(late.arm)
    assert late.arm in play(bandit, [0.5] * 3, 200)


@every_kind
def test_two_equal_arms_tie_at_random(kind):
    last = [play(kind(2, seed=seed), [0.5, 0.5], 45)[-1] for seed in range(100)]
    assert 30 <= sum(last) <= 70


@every_kind
def test_late_rewards_in_any_order_reach_their_own_decisions(kind):
    rng = np.random.default_rng(0)
    bandit, contexts, rewards = kind(3, log=True, seed=0), rng.random((60, 2)), rng.random(60)
    decisions = bandit.decide_many(contexts)
    ways = [
        lambda n: bandit.update(decisions[n], rewards[n]),
        lambda n: bandit.credit(decisions[n].id, rewards[n]),
        lambda n: bandit.update(decisions[n].arm, rewards[n], contexts[n]),
    ]
    for n in rng.permutation(60):
        ways[n % 3](n)
    log = bandit.log()
    np.testing.assert_array_equal(log.rewards, rewards)
    np.testing.assert_array_equal(log.contexts, contexts)
    assert list(zip(range(60), log.actions, log.propensities, strict=True)) == decisions
    assert bandit.pending == []


@given(st.permutations(range(12)))
def test_what_is_learned_does_not_depend_on_the_order_of_rewards(order):
    rng = np.random.default_rng(0)
    contexts, rewards, later = rng.random((12, 2)), rng.random(12), rng.normal(size=(50, 2))
    choices = []
    for sequence in (range(12), order):
        bandit = bandits.LinUCB(3, seed=0)
        bandit.decide_many(contexts)
        for n in sequence:
            bandit.credit(n, rewards[n])
        choices.append(bandit.choose_many(later))
    assert choices[0] == choices[1]


@every_kind
def test_a_reloaded_bandit_makes_the_same_later_choices(kind, tmp_path):
    def run(bandit, seed):
        rng, decisions = np.random.default_rng(seed), []
        for _ in range(150):
            decisions.append(bandit.decide(rng.normal(size=2)))
            if len(bandit.pending) > 5:
                bandit.credit(rng.choice(bandit.pending), rng.uniform(-1, 3))
        return decisions

    bandit = kind(["a", 7, "c"], reward_range=(-1, 3), log=True, seed=0)
    bandit.add_arm("d")
    bandit.retire_arm("c")
    run(bandit, 1)
    bandit.save(tmp_path / "bandit.ul")
    reloaded = ul.load(tmp_path / "bandit.ul")
    assert run(reloaded, 2) == run(bandit, 2)
    np.testing.assert_array_equal(reloaded.log("drop").rewards, bandit.log("drop").rewards)
    assert reloaded.summary() == bandit.summary()


MULTI_ARMED = ["explore-then-commit", "ucb", "kl-ucb", "thompson"]
MOVES = "round", "round", "round", "choose", "late", "by id", "refused", "add", "copy", "look"


@pytest.mark.parametrize("kind", MULTI_ARMED)
@given(st.lists(st.sampled_from(MOVES), min_size=10, max_size=40))
def test_keeping_no_log_changes_no_choice_and_loses_no_late_reward(kind, moves):
    def run(bandit):
        rng, seen, unrewarded = np.random.default_rng(0), [], []
        for move in moves:
            if move in ("round", "choose", "refused"):
                seen.append(arm := bandit.choose())
                if move == "refused":
                    with pytest.raises(ul.InputError, match="outside the range"):
                        bandit.update(arm, 3.5)
                unrewarded.append(arm)
            if move in ("round", "refused", "late") and unrewarded:
                bandit.update(unrewarded.pop(), rng.choice([rng.uniform(-1, 3), 1]).item())
            elif move == "by id" and unrewarded:
                bandit.credit(bandit.pending[0], 2)
                unrewarded.pop(0)
            elif move == "add":
                bandit.add_arm(f"arm {len(bandit.arms)}")
            elif move == "copy":
                bandit = copy.deepcopy(bandit)
            elif move == "look":
                seen.append(bandit.pending)
        return seen, bandit.pending, bandit.to_markdown(17)

    make = partial(KINDS[kind], ["a", 1000, "c"], reward_range=(-1, 3), seed=0)
    assert run(make()) == run(make(log=True))


def test_threads_that_keep_no_log_lose_no_round():
    bandit = bandits.UCB(4, seed=0)

    def work(_):
        for _ in range(5000):
            bandit.update(bandit.choose(), 0.5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    table = bandit.table()
    assert table["pulls"].sum() == table["rewards"].sum() == 20_000
    assert bandit.pending == []


@every_kind
def test_threads_lose_no_decision_and_mix_up_no_reward(kind, tmp_path):
    bandit = kind(4, log=True, seed=0)

    def work(thread):
        for n in range(250):
            bandit.update(bandit.decide([thread / 4, 1.0]), thread / 4)
            if n == 100:
                bandit.save(tmp_path / f"{thread}.ul")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    log = bandit.log()
    assert len(log) == 1000
    np.testing.assert_array_equal(log.rewards, log.contexts[:, 0])
    assert len(ul.load(tmp_path / "0.ul").pending) <= 3


@every_kind
def test_a_batch_equals_single_choices(kind):
    contexts = np.random.default_rng(0).normal(size=(30, 2))
    one, other = kind(3, seed=0), kind(3, seed=0)
    for _ in range(4):
        batch = one.decide_many(contexts)
        assert batch == [other.decide(context) for context in contexts]
        one.update_many(batch, contexts[:, 0] > 0)
        for decision, context in zip(batch, contexts, strict=True):
            other.update(decision, context[0] > 0)


def test_a_batch_of_ucb_spreads_over_the_arms():
    assert set(Counter(ul.UCB(4, seed=0).choose_many(100)).values()) == {25}


@every_kind
@pytest.mark.parametrize(
    ("arm", "reward", "message"),
    [
        (7, 1.0, "no arm 7; the arms are 0, 1 and 2"),
        (-1, 1.0, "no arm -1"),
        (None, math.nan, "reward is nan"),
        (None, None, "reward is None"),
        (None, 1.5, "outside the range 0 to 1"),
    ],
)
def test_a_bad_update_is_an_error_and_changes_nothing(kind, arm, reward, message):
    bandit = kind(3, seed=0)
    first, second = bandit.decide(CONTEXT), bandit.decide(CONTEXT)
    before = bandit.summary()
    with pytest.raises(ul.InputError, match=message):
        bandit.update(second if arm is None else arm, reward)
    with pytest.raises(ul.InputError, match=message):
        bandit.update_many([first, second if arm is None else arm], [1.0, reward])
    assert (bandit.summary(), bandit.pending) == (before, [0, 1])


def test_a_reward_counts_once_and_only_for_a_decision_that_was_made():
    bandit = ul.UCB(2, seed=0)
    bandit.update(decision := bandit.decide(), 1.0)
    with pytest.raises(ul.InputError, match="had its reward already"):
        bandit.update(decision, 1.0)
    with pytest.raises(ul.InputError, match="no decision 5"):
        bandit.credit(5, 1.0)


def test_a_reward_that_could_belong_to_several_contexts_is_refused():
    bandit = bandits.EpsilonGreedy(1, seed=0)
    bandit.choose_many([[0.0], [1.0]])
    with pytest.raises(ul.InputError, match="Say which"):
        bandit.update(0, 1.0)


def test_the_log_does_not_guess_at_missing_rewards():
    bandit = ul.UCB(2, log=True, seed=0)
    bandit.decide_many(3)
    bandit.credit(1, 1.0)
    bandit.discard(2)
    with pytest.raises(ul.InputError, match="No reward has arrived for 1 decision"):
        bandit.log()
    assert bandit.log(pending=0).rewards.tolist() == [0, 1]
    assert bandit.log(pending="drop").rewards.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ul.UCB(0), "number of arms"),
        (lambda: ul.UCB(["a", "a"]), "Two arms"),
        (lambda: ul.UCB(2, reward_range=(1, 1)), "reward_range"),
        (lambda: ul.UCB(2).add_arm(1), "already in play"),
        (lambda: ul.UCB(1).retire_arm(0), "last in play"),
        (lambda: bandits.EpsilonGreedy(2, epsilon=1.5), "epsilon"),
        (lambda: bandits.LinUCB(2).choose(), "needs a context"),
        (lambda: bandits.LinUCB(2).choose([1, math.nan]), "Feature 1 of context 0 is nan"),
        (lambda: bandits.LinUCB(2).choose([[1, 2]]), "one flat list"),
        (lambda: bandits.EpsilonGreedy(2).update(0, 1, [1.0]), "without its propensity"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ul.InputError, match=message):
        call()


@pytest.mark.parametrize("bad", [[1.0], [1.0, math.nan], [math.inf, 0.0], ["a", "b"], None])
def test_a_bad_context_is_refused_after_good_ones(bad):
    bandit = bandits.LinUCB(2, seed=0)
    play(bandit, [0, 1], 3)
    with pytest.raises(ul.InputError, match="context"):
        bandit.choose(bad)
    assert bandit.pending == []
