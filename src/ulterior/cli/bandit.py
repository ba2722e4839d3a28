"""`ulterior bandit`: simulate bandits, and learn and evaluate policies from their logs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from cyclopts import App, Parameter

import ulterior as ul
from ulterior.cli.options import Json, Level, Out, Renames, Seed, listed, renamed
from ulterior.cli.terminal import check_out, deliver
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError

if TYPE_CHECKING:
    from ulterior.bandits import Bandit, BanditProblem, LearnedPolicy

app = App(name="bandit", help="Simulate bandits, and learn and evaluate policies from their logs.")

LogTable: TypeAlias = Annotated[
    Path, Parameter(help="A table with the columns arm, reward and propensity.")
]
Context: TypeAlias = Annotated[
    tuple[str, ...], Parameter(help="The columns known before each decision: age,device.")
]
Categorical: TypeAlias = Annotated[
    tuple[str, ...], Parameter(help="Context columns whose numbers are codes for categories.")
]
AllArms: TypeAlias = Annotated[
    tuple[str, ...], Parameter(help="Every arm, if the log does not show them all: a,b,c.")
]
Cluster: TypeAlias = Annotated[
    str, Parameter(help="The column of users, whose rows may be alike; none; or auto, for user_id.")
]
RewardRange: TypeAlias = Annotated[
    tuple[float, float], Parameter(help="The lowest and highest possible rewards.")
]

_MULTI_ARMED = "explore-then-commit", "ucb", "kl-ucb", "thompson"
_CONTEXTUAL = "contextual-explore-then-commit", "epsilon-greedy", "linucb"


@app.command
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
    context: Context = (),
    categorical: Categorical = (),
    columns: Renames = (),
    reward_range: RewardRange = (0.0, 1.0),
    level: Level = 0.95,
    seed: Seed = 0,
    json: Json = False,
    out: Out = None,
) -> None:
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
    check_out(out, table)
    if (table is None) == (not means):
        raise InputError("Give either a table of the arms, or --means 0.1,0.2,0.3.")
    if table is None:
        if context or categorical or columns:
            raise InputError("--context, --categorical and --column need a table, not --means.")
        problem = ul.bandits.BanditProblem.of_means(listed(means), reward_range=reward_range)
    else:
        problem = ul.io.read_bandit_problem(
            table,
            listed(context),
            categorical=listed(categorical),
            columns=renamed(columns),
            reward_range=reward_range,
        )
    contextual = problem.contexts.shape[1] > 0
    names = listed(algorithm) or (_CONTEXTUAL if contextual else _MULTI_ARMED)
    bandits = {name: _bandit(name, problem, horizon, n_explore, epsilon, alpha) for name in names}
    if seeds is None:
        seeds = 10 if contextual else 100
    result = ul.bandits.simulate(
        bandits, problem, horizon, n_seeds=seeds, delay=delay, level=level, seed=seed
    )
    deliver(result, json, out)


def _bandit(
    name: str,
    problem: "BanditProblem",
    horizon: int,
    n_explore: int | None,
    epsilon: float,
    alpha: float,
) -> "Bandit":
    bandits, committing = ul.bandits, {"horizon": horizon, "n_explore": n_explore}
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "explore-then-commit": (bandits.ExploreThenCommit, committing),
        "ucb": (bandits.UCB, {"horizon": horizon}),
        "ucb-anytime": (bandits.UCB, {}),
        "kl-ucb": (bandits.KLUCB, {}),
        "thompson": (bandits.ThompsonSampling, {}),
        "contextual-explore-then-commit": (bandits.ContextualExploreThenCommit, committing),
        "epsilon-greedy": (bandits.EpsilonGreedy, {"epsilon": epsilon}),
        "linucb": (bandits.LinUCB, {"alpha": alpha}),
    }
    check_choice("--algorithm", name, list(kinds))
    if name in _CONTEXTUAL and not problem.contexts.shape[1]:
        raise InputError(f"{name} needs contexts: give a table with best_arm, and --context.")
    kind, options = kinds[name]
    bandit: Bandit = kind(problem.arms, reward_range=problem.reward_range, **options)
    return bandit


@app.command
def learn(
    log: LogTable,
    *,
    context: Context = (),
    categorical: Categorical = (),
    columns: Renames = (),
    reward_range: RewardRange = (0.0, 1.0),
    cluster: Cluster = "auto",
    holdout: float = 0.25,
    level: Level = 0.95,
    seed: Seed = 0,
    json: Json = False,
    out: Out = None,
) -> None:
    """Learn a policy from a log, and estimate its value on rows that were held out.

    Args:
        holdout: The share of the rows that is kept for the estimate. With 0, learn from all.
    """
    check_out(out, log)
    decisions = ul.io.read_bandit_log(
        log,
        listed(context),
        categorical=listed(categorical),
        columns=renamed(columns),
        reward_range=reward_range,
        cluster=None if cluster == "none" else cluster,
    )
    deliver(ul.bandits.learn_policy(decisions, holdout=holdout, level=level, seed=seed), json, out)


@app.command
def evaluate(
    log: LogTable,
    *,
    policy: str | None = None,
    arm: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    policy_column: str | None = None,
    context: Context = (),
    categorical: Categorical = (),
    columns: Renames = (),
    arms: AllArms = (),
    reward_range: RewardRange = (0.0, 1.0),
    cluster: Cluster = "auto",
    min_propensity: float | None = None,
    level: Level = 0.95,
    json: Json = False,
    out: Out = None,
) -> None:
    """Estimate what another policy would have earned on a log.

    Args:
        policy: The word uniform, or a file from `ulterior bandit learn --out`.
        arm: Evaluate always playing this arm.
        policy_column: Evaluate the choices that are in this column.
        min_propensity: The least probability that the logger could give any arm, if you know it.
    """
    if sum(option is not None for option in (policy, arm, policy_column)) != 1:
        raise InputError(
            "Name one policy: --policy uniform, --policy FILE, --arm LABEL or --policy-column NAME."
        )
    target: Any = policy if arm is None else {arm: 1.0}
    known, coded, saved = listed(context), listed(categorical), None
    if policy not in (None, "uniform"):
        target = _load_policy(saved := Path(target))
        known = target.columns + known
        coded += [column for column, category in target.features or () if category is not None]
    check_out(out, log, saved)
    renames = renamed(columns)
    decisions = ul.io.read_bandit_log(
        log,
        known,
        categorical=coded,
        columns=renames,
        arms=listed(arms) or None,
        reward_range=reward_range,
        cluster=None if cluster == "none" else cluster,
    )
    if policy_column is not None:
        target = ul.io.read_bandit_choices(log, policy_column, decisions, columns=renames)
    result = ul.bandits.evaluate(decisions, target, level=level, min_propensity=min_propensity)
    deliver(result, json, out)


def _load_policy(path: Path) -> "LearnedPolicy":
    if not isinstance(policy := ul.load(path), ul.bandits.LearnedPolicy):
        raise InputError(f"{path} holds a {type(policy).__name__}, not a learned bandit policy.")
    return policy
