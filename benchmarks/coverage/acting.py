"""The intervals and tests of bandits and of policy gradients, on samples whose truth is known.

Cloning and DAgger print scores, and no interval or test.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats
from scipy.special import expit, softmax

import ulterior as ul
from ulterior.core.errors import ConvergenceWarning

Rng = np.random.Generator
Outcome = dict[str, bool]

# Logs

_SLOPES = np.array([[1.0, 0.0], [-1.0, 0.5], [0.0, -1.0]])
_POPULATION = stats.norm.ppf(stats.qmc.Sobol(2, seed=0).random(2**14))


def _click_rates(contexts: Any, base: float = 0.0) -> Any:
    return expit(base + contexts @ _SLOPES.T)


def _log(rng: Rng, n: int, base: float = 0.0, sureness: float = 0.0) -> Any:
    """Return a log of three arms, from a logger that leans this far toward the worst."""
    contexts, rows = rng.normal(size=(n, 2)), np.arange(n)
    chances = softmax(-sureness * contexts @ _SLOPES.T, axis=1)
    arms = rng.multinomial(1, chances).argmax(axis=1)
    clicks = rng.random(n) < _click_rates(contexts, base)[rows, arms]
    return ul.bandits.Log.of(arms, clicks, chances[rows, arms], contexts, arms=3)


def _judged(found: Any, truth: float) -> Outcome:
    methods = "importance_weighted", "self_normalized", "doubly_robust"
    ends = {name.replace("_", " "): getattr(found, name) for name in methods}
    covered = {f"{name} covers": bool(e.low <= truth <= e.high) for name, e in ends.items()}
    return covered | {"check of support rejects": not found.supported}


def fixed_policy(rng: Rng, n: int = 2000, base: float = 0.0, sureness: float = 0.0) -> Outcome:
    found = ul.bandits.evaluate(_log(rng, n, base, sureness), {0: 1.0})
    return _judged(found, _click_rates(_POPULATION, base)[:, 0].mean())


def log_with_a_rule(rng: Rng, n: int = 2000) -> Outcome:
    """In one context of 25 the logger never takes the first arm, which would always pay there."""
    contexts = rng.random((n, 2))
    barred = contexts[:, 0] < 0.04
    arms = rng.integers(barred, 3)
    clicks = rng.random(n) < 0.1
    log = ul.bandits.Log.of(arms, clicks, np.where(barred, 1 / 2, 1 / 3), contexts)
    found = _judged(ul.bandits.evaluate(log, {0: 1.0}), 0.04 + 0.96 * 0.1)
    return {name: held for name, held in found.items() if name.endswith("covers")}


def _learned(log: Any) -> Outcome:
    policy = ul.bandits.learn_policy(log)
    chances = policy.action_probabilities(_POPULATION)
    return _judged(policy.evaluation, (chances * _click_rates(_POPULATION)).sum(axis=1).mean())


def learned_policy(rng: Rng) -> Outcome:
    return _learned(_log(rng, 2000))


def _learned_from_rates(log: Any, rates: Any) -> Outcome:
    policy = ul.bandits.learn_policy(log)
    return _judged(policy.evaluation, policy.shares @ rates)


def learned_from_two_arms(rng: Rng) -> Outcome:
    rates, arms = np.array([0.3, 0.7]), rng.integers(2, size=4900)
    clicks, noise = rng.random(len(arms)) < rates[arms], rng.normal(size=(len(arms), 1))
    return _learned_from_rates(ul.bandits.Log.of(arms, clicks, [0.5] * len(arms), noise), rates)


def learned_from_totals(rng: Rng, rates: Any = (0.3, 0.7), each: int = 2450) -> Outcome:
    """The log is spelled out from each arm's number of clicks, and so is sorted by the reward."""
    arms = np.arange(len(rates)).repeat(each)
    clicks = (np.arange(each) < rng.binomial(each, rates)[:, None]).ravel()
    return _learned_from_rates(ul.bandits.Log.of(arms, clicks, [1 / len(rates)] * len(arms)), rates)


def log_of_thompson(rng: Rng, rates: Any = (0.3, 0.4, 0.45)) -> Outcome:
    """The worst arm is judged, which a learning bandit soon all but drops."""
    bandit = ul.bandits.ThompsonSampling(len(rates), log=True, seed=rng)
    for _ in range(1000):
        arm = bandit.choose()
        bandit.update(arm, rng.random() < rates[arm])
    fixed = _judged(ul.bandits.evaluate(bandit.log(), {0: 1.0}), rates[0])
    return _with_learned(fixed, _learned_from_rates(bandit.log(), rates))


def log_of_epsilon_greedy(rng: Rng) -> Outcome:
    bandit, contexts = ul.bandits.EpsilonGreedy(3, log=True, seed=rng), rng.normal(size=(1000, 2))
    for context, rates in zip(contexts, _click_rates(contexts), strict=True):
        arm = bandit.choose(context)
        bandit.update(arm, rng.random() < rates[arm])
    fixed = _judged(ul.bandits.evaluate(bandit.log(), {0: 1.0}), 0.5)
    return _with_learned(fixed, _learned(bandit.log()))


def log_of_users(rng: Rng, same_arm: bool) -> Outcome:
    """Each of 60 users has a click rate of their own, and a few supply most rows."""
    users = np.arange(60).repeat(np.ceil(20 * rng.lognormal(size=60)).astype(int))
    arms = rng.integers(2, size=60)[users] if same_arm else rng.integers(2, size=len(users))
    clicks = rng.random(len(users)) < rng.beta(1, 2, 60)[users]
    log = ul.bandits.Log.of(arms, clicks, [0.5] * len(users), clusters=users)
    learned = _learned_from_rates(log, np.full(2, 1 / 3))
    return _with_learned(_judged(ul.bandits.evaluate(log, {0: 1.0}), 1 / 3), learned)


def _with_learned(fixed: Outcome, learned: Outcome) -> Outcome:
    return fixed | {f"learned policy: {name}": held for name, held in learned.items()}


# Regret


def regret_of_committing(rng: Rng, tries: int, horizon: int = 5000) -> Outcome:
    wins, worse, better = np.arange(tries + 1), stats.binom(tries, 0.4), stats.binom(tries, 0.6)
    mistake = worse.pmf(wins) @ (better.cdf(wins - 1) + better.pmf(wins) / 2)
    truth = 0.2 * (tries + (horizon - 2 * tries) * mistake)
    bandit = ul.bandits.ExploreThenCommit(2, n_explore=tries)
    low, high = _regret(bandit, [0.4, 0.6], horizon, 100, rng).interval_at(-1)
    return {"mean regret covers": bool(low <= truth <= high)}


def _regret(bandit: Any, problem: Any, horizon: int, n_seeds: int, seed: Any) -> Any:
    return ul.bandits.simulate({"it": bandit}, problem, horizon, n_seeds=n_seeds, seed=seed)["it"]


@cache
def _many_runs(kind: Any) -> Any:
    """Return a rule's curve over many seeds, and its problem. No closed form is known."""
    problem, n_seeds = ul.bandits.BanditProblem.of_means([0.1, 0.12, 0.2]), 10_000
    if kind is ul.bandits.LinUCB:
        contexts, n_seeds = _POPULATION[:256], 1000
        problem = ul.bandits.BanditProblem.of_means(_click_rates(contexts), contexts)
    return _regret(kind(3), problem, 500, n_seeds, 0), problem


def regret_of_learning(rng: Rng, kind: Any, n_seeds: int = 100) -> Outcome:
    many, problem = _many_runs(kind)
    found = _regret(kind(3), problem, 500, n_seeds, rng)
    (low, high), (least, most) = found.interval_at(-1), found.spread[:, -1]
    return {
        "mean regret covers": bool(low <= many.mean[-1] <= high),
        "range of single runs covers": bool(least <= rng.choice(many.regret[:, -1]) <= most),
    }


# Returns


@dataclass
class Lottery(gym.Env):
    """An episode is one step, whose reward is drawn whatever the action."""

    draw: Callable[[Rng], float]
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> Any:
        return 0, float(self.draw(self.np_random)), True, False, {}


RETURNS: dict[str, tuple[Callable[[Rng], float], float]] = {
    "normal": (lambda rng: rng.normal(1, 1), 1.0),
    "skewed": (lambda rng: rng.lognormal(), np.exp(0.5)),
    "rare success": (lambda rng: rng.random() < 0.015, 0.015),
    "rare failure": (lambda rng: 500 if rng.random() < 0.98 else rng.uniform(0, 500), 495.0),
    "noise and rare failure": (lambda rng: rng.normal(3000, 20) * (rng.random() < 0.99), 2970.0),
}
"""How each kind of return is drawn, and its mean."""


def mean_return(rng: Rng, kind: str, episodes: int = 100) -> Outcome:
    draw, truth = RETURNS[kind]
    low, high = ul.learn.evaluate(Lottery(draw), lambda _: 0, episodes, seed=rng).interval
    return {"mean return covers": bool(low <= truth <= high)}


class Errand(Lottery):
    """Each step costs 1. It takes from 5 to 11 of them or, once in 50 times, never ends."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        start = super().reset(seed=seed)
        self.left = self.draw(self.np_random)
        return start

    def step(self, action: int) -> Any:
        self.left -= 1
        return 0, -1.0, bool(self.left == 0), False, {}


def rare_time_out(rng: Rng) -> Outcome:
    errand = partial(Errand, lambda rng: np.inf if rng.random() < 0.02 else rng.integers(5, 12))
    spec = gym.envs.registration.EnvSpec("Errand-v0", errand, max_episode_steps=100)
    make = partial(gym.make, spec, disable_env_checker=True)
    low, high = ul.learn.evaluate(make, lambda _: 0, seed=rng).interval
    return {"mean return covers": bool(low <= -(0.98 * 8 + 0.02 * 100) <= high)}


def _trained(rng: Rng, kind: str, margin: float) -> Any:
    """Return 20 short batches of training, toward a target this far below every policy's mean."""
    draw, truth = RETURNS[kind]
    options = {"steps": 80, "batch_steps": 4, "target_return": truth - margin, "seed": rng}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return ul.learn.train(Lottery(draw), "reinforce", **options)


def target_out_of_reach(rng: Rng, kind: str) -> Outcome:
    return {"confirmation rejects": _trained(rng, kind, -1e-9).reached}


def target_within_reach(rng: Rng, kind: str, margin: float) -> Outcome:
    confirmed = _trained(rng, kind, margin).confirmation
    low, high = confirmed.interval if confirmed else (-np.inf, np.inf)
    return {"confirmed return covers": bool(low <= RETURNS[kind][1] <= high)}


def counted_model(rng: Rng) -> Outcome:
    moves, rewards = rng.dirichlet(np.ones(4), (4, 2)), rng.random((4, 2))

    def sampler(states: Any, actions: Any, rng: Rng) -> Any:
        ahead = rng.multinomial(1, moves[states, actions]).argmax(axis=1)
        return ahead, 1.0 * (rng.random(len(states)) < rewards[states, actions])

    plan = ul.learn.model_based_rl(sampler, 4, 2, 200, discount=0.5, batched=True, seed=rng)
    mdp = ul.MDP(moves, rewards, discount=0.5)
    own, best = ul.evaluate_policy(mdp, plan.policy).values, ul.solve(mdp).values
    return {"bound on every value covers": bool(((plan.lower <= own) & (best <= plan.upper)).all())}


TRIALS: dict[str, Callable[[Rng], Outcome]] = {
    "even log": fixed_policy,
    "log of 60 rows": partial(fixed_policy, n=60),
    "log with rare clicks": partial(fixed_policy, base=-6.0),
    "log with tiny propensities": partial(fixed_policy, sureness=3.0),
    "log that bars an arm in a few contexts": log_with_a_rule,
    "log of Thompson sampling": log_of_thompson,
    "log of Thompson sampling, equal arms": partial(log_of_thompson, rates=(0.4, 0.4, 0.4)),
    "log of epsilon-greedy": log_of_epsilon_greedy,
    "log of users": partial(log_of_users, same_arm=False),
    "log of users who keep one arm": partial(log_of_users, same_arm=True),
    "learned policy": learned_policy,
    "learned policy, two arms": learned_from_two_arms,
    "learned policy, sorted log": learned_from_totals,
    "learned policy, sorted log of 20 equal arms": partial(
        learned_from_totals, rates=[0.3] * 20, each=400
    ),
    "regret, often commits wrongly": partial(regret_of_committing, tries=10),
    "regret, seldom commits wrongly": partial(regret_of_committing, tries=65),
    "regret of UCB": partial(regret_of_learning, kind=ul.UCB),
    "regret of Thompson sampling": partial(regret_of_learning, kind=ul.bandits.ThompsonSampling),
    "regret of KL-UCB": partial(regret_of_learning, kind=ul.bandits.KLUCB),
    "regret of LinUCB, 10 seeds": partial(regret_of_learning, kind=ul.bandits.LinUCB, n_seeds=10),
    "regret of Thompson sampling, 10 seeds": partial(
        regret_of_learning, kind=ul.bandits.ThompsonSampling, n_seeds=10
    ),
    **{f"returns: {kind}": partial(mean_return, kind=kind) for kind in RETURNS},
    "returns: rare time-out": rare_time_out,
    "returns: skewed, 20 episodes": partial(mean_return, kind="skewed", episodes=20),
    "target out of reach: normal": partial(target_out_of_reach, kind="normal"),
    "target out of reach: rare failure": partial(target_out_of_reach, kind="rare failure"),
    "target within reach": partial(target_within_reach, kind="normal", margin=0.2),
    "model counted from draws": counted_model,
}
