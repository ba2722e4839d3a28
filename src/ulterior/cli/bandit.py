"""`ulterior bandit`: simulate bandits, and learn and evaluate policies from their logs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from cyclopts import App, Parameter

import ulterior as ul
from ulterior.cli.options import Level, Renames, Seed, listed, renamed
from ulterior.cli.terminal import delivering
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError

app = App(name="bandit", help="Simulate bandits, and learn and evaluate policies from their logs.")

LogTable: TypeAlias = Annotated[
    Path, Parameter(help="A table with the columns arm, reward and propensity.")
]
Cluster: TypeAlias = Annotated[
    str, Parameter(help="The column of users, whose rows may be alike; none; or auto, for user_id.")
]

_MULTI_ARMED = "explore-then-commit", "ucb", "kl-ucb", "thompson"
_CONTEXTUAL = "contextual-explore-then-commit", "epsilon-greedy", "linucb"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Reading:
    """The options for reading a log or a problem.

    Args:
        context: The columns known before each decision: age,device.
        categorical: Context columns whose numbers are codes for categories.
        reward_range: The lowest and highest possible rewards.
    """

    context: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    columns: Renames = ()
    reward_range: tuple[float, float] = (0.0, 1.0)

    def chosen(self) -> dict[str, Any]:
        names = {"context": listed(self.context), "categorical": listed(self.categorical)}
        return vars(self) | names | {"columns": renamed(self.columns)}


_READING = _Reading()


@app.command
@delivering
def simulate(
    table: Path | None = None,
    *,
    means: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    algorithm: tuple[str, ...] = (),
    horizon: int = 10_000,
    seeds: int | None = None,
    delay: int = 0,
    epsilon: float = 0.1,
    alpha: float = 0.75,
    n_explore: int | None = None,
    reading: _Reading = _READING,
    level: Level = 0.95,
    seed: Seed = 0,
) -> Any:
    """Compare bandits by their regret on a simulated problem.

    Args:
        table: The columns arm and mean; or arm and reward, to redraw observed rewards; or best_arm
            with --context.
        means: The arms' mean rewards, in place of a table: 0.1,0.12,0.2.
        algorithm: Any of explore-then-commit, ucb, ucb-anytime, kl-ucb, thompson and, with a
            context, contextual-explore-then-commit, epsilon-greedy, linucb.
        horizon: The number of rounds.
        seeds: The number of runs. By default 100, or 10 with a context.
        delay: How many further choices are made before a reward arrives.
        epsilon: The chance of a random arm, for epsilon-greedy.
        alpha: The size of linucb's bonus.
        n_explore: The N of explore-then-commit. By default it follows from the horizon.
    """
    if (table is None) == (not means):
        raise InputError("Give either a table of the arms, or --means 0.1,0.2,0.3.")
    if table is not None:
        problem = ul.io.read_bandit_problem(table, **reading.chosen())
    elif reading.context or reading.categorical or reading.columns:
        raise InputError("--context, --categorical and --column need a table, not --means.")
    else:
        ends = reading.reward_range
        problem = ul.bandits.BanditProblem.of_means(listed(means), reward_range=ends)
    committing = {"horizon": horizon, "n_explore": n_explore}
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "explore-then-commit": (ul.bandits.ExploreThenCommit, committing),
        "ucb": (ul.bandits.UCB, {"horizon": horizon}),
        "ucb-anytime": (ul.bandits.UCB, {}),
        "kl-ucb": (ul.bandits.KLUCB, {}),
        "thompson": (ul.bandits.ThompsonSampling, {}),
        "contextual-explore-then-commit": (ul.bandits.ContextualExploreThenCommit, committing),
        "epsilon-greedy": (ul.bandits.EpsilonGreedy, {"epsilon": epsilon}),
        "linucb": (ul.bandits.LinUCB, {"alpha": alpha}),
    }
    bandits, contextual = {}, problem.contexts.shape[1] > 0
    for name in listed(algorithm) or (_CONTEXTUAL if contextual else _MULTI_ARMED):
        check_choice("--algorithm", name, list(kinds))
        if name in _CONTEXTUAL and not contextual:
            raise InputError(f"{name} needs contexts: give a table with best_arm, and --context.")
        kind, options = kinds[name]
        bandits[name] = kind(problem.arms, reward_range=problem.reward_range, **options)
    if seeds is None:
        seeds = 10 if contextual else 100
    return ul.bandits.simulate(
        bandits, problem, horizon, n_seeds=seeds, delay=delay, level=level, seed=seed
    )


@app.command
@delivering
def learn(
    log: LogTable,
    *,
    reading: _Reading = _READING,
    cluster: Cluster = "auto",
    holdout: float = 0.25,
    level: Level = 0.95,
    seed: Seed = 0,
) -> Any:
    """Learn a policy from a log, and estimate its value on rows that were held out.

    Args:
        holdout: The share of the rows that is kept for the estimate. With 0, learn from all.
    """
    users = None if cluster == "none" else cluster
    decisions = ul.io.read_bandit_log(log, cluster=users, **reading.chosen())
    return ul.bandits.learn_policy(decisions, holdout=holdout, level=level, seed=seed)


@app.command
@delivering
def evaluate(
    log: LogTable,
    *,
    policy: Annotated[Literal["uniform"] | Path | None, Parameter(show_choices=False)] = None,
    arm: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    policy_column: str | None = None,
    reading: _Reading = _READING,
    arms: tuple[str, ...] = (),
    cluster: Cluster = "auto",
    min_propensity: float | None = None,
    level: Level = 0.95,
) -> Any:
    """Estimate what another policy would have earned on a log.

    Args:
        policy: The word uniform, or a file from `ulterior bandit learn --out`.
        arm: Evaluate always playing this arm.
        policy_column: Evaluate the choices that are in this column.
        arms: Every arm, if the log does not show them all: a,b,c.
        min_propensity: The least probability that the logger could give any arm, if you know it.
    """
    if sum(option is not None for option in (policy, arm, policy_column)) != 1:
        raise InputError(
            "Name one policy: --policy uniform, --policy FILE, --arm LABEL or --policy-column NAME."
        )
    target: Any = policy if arm is None else {arm: 1.0}
    given, users = reading.chosen(), None if cluster == "none" else cluster
    if isinstance(policy, Path):
        if not isinstance(target := ul.load(policy), ul.bandits.LearnedPolicy):
            kind = type(target).__name__
            raise InputError(f"{policy} holds a {kind}, not a learned bandit policy.")
        given["context"] = target.columns + given["context"]
        given["categorical"] += [name for name, code in target.features or () if code is not None]
    decisions = ul.io.read_bandit_log(log, arms=listed(arms) or None, cluster=users, **given)
    if policy_column is not None:
        target = ul.io.read_bandit_choices(log, policy_column, decisions, columns=given["columns"])
    return ul.bandits.evaluate(decisions, target, level=level, min_propensity=min_propensity)
