"""Bandit logs and simulation problems, read from tables and written to them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ulterior.bandits.log import LOG_COLUMNS, Arms, Feature, Log, check_arms, check_contexts
from ulterior.bandits.online.runs import BanditProblem
from ulterior.core.checks import Range, as_list, check_range, reward_fault
from ulterior.core.database import write_table
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.resources import require_memory
from ulterior.core.text import name_key
from ulterior.core.types import Floats, Ints
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.labels import BLANK, Labels, label_key
from ulterior.model.policies.adapters import one_hot

_USER_COLUMNS = "user_id", "user", "visitor_id", "customer_id", "cluster_id"
_MOST_CATEGORIES = 1000


def read_bandit_log(
    source: TableSource,
    context: Sequence[str] = (),
    *,
    categorical: Collection[str] = (),
    columns: Mapping[str, str] | None = None,
    arms: Arms | None = None,
    reward_range: Range = (0.0, 1.0),
    cluster: str | None = "auto",
) -> Log:
    """Read a table with the columns `arm`, `reward` and `propensity`, a row for each decision.

    Args:
        source: A CSV or Parquet file, or a data frame.
        context: The columns that were known before each decision. One of text gives a feature for
            each category.
        categorical: Context columns whose numbers are codes for categories.
        columns: Your own names for the three columns, such as {"arm": "item_id"}.
        arms: Every arm, if the table does not show them all.
        reward_range: The lowest and highest possible rewards.
        cluster: The column that names each row's user, whose rows may be alike. By default one
            called `user_id`, `user`, `visitor_id`, `customer_id` or `cluster_id`, if there is one.
    """
    table = Table(source, "log", LOG_COLUMNS, columns)
    numbers, categories = _context_columns(table, context, categorical, LOG_COLUMNS)
    if cluster == "auto":
        cluster = next(filter(table.has, _USER_COLUMNS), None)
    users = [cluster] if cluster and cluster not in categories else []
    read = table.read(
        ["arm", *categories, *users], ["reward", "propensity", *numbers], blank_ok=users
    )
    actions, labels = read.labels["arm"]
    if arms is not None:
        names = check_arms(arms)
        labels = Labels.of(names, len(names), "arm")
        actions = read.indices("arm", labels, "the arms given")
    contexts, features = _contexts(read, numbers, categories)
    rewards, propensities = read.numbers["reward"], read.numbers["propensity"]
    ends = check_range(reward_range)
    log = Log(labels, actions.astype(np.int64), rewards, propensities, contexts, ends, features)
    return replace(log, clusters=_clusters(read, cluster) if cluster else None).checked(read.place)


def _clusters(read: Records, column: str) -> Ints | None:
    """Return each row's user as a number, or None if that groups nothing. A blank is a stranger."""
    codes, labels = read.labels[column]
    clusters = np.where(codes == BLANK, len(labels) - 1 + (codes == BLANK).cumsum(), codes)
    return clusters if 1 < clusters.max() + 1 < read.n_rows else None


def read_bandit_choices(
    source: TableSource, column: str, log: Log, *, columns: Mapping[str, str] | None = None
) -> Floats:
    """Return the probabilities of the policy whose choice for each row of `log` is in `column`."""
    read = Table(source, "log", LOG_COLUMNS, columns).read([column])
    choices = read.indices(column, log.arms, "the log's arms (list them all with --arms)")
    return one_hot(choices, len(log.arms))


def write_bandit_log(log: Log, path: FilePath) -> None:
    """Write a log as CSV or Parquet. Unnamed features become the columns x0, x1 and so on."""
    for name, _ in log.features or ():
        if name in LOG_COLUMNS:
            raise InputError(f"The feature {name!r} has the name of a log's own column.")
    write_table(log.table(), path)


def read_bandit_problem(
    source: TableSource,
    context: Sequence[str] = (),
    *,
    categorical: Collection[str] = (),
    columns: Mapping[str, str] | None = None,
    reward_range: Range = (0.0, 1.0),
) -> BanditProblem:
    """Read a problem to simulate, from a table of one of three kinds.

    With `arm` and `mean`, each arm pays the top or the bottom of the range. With `arm` and
    `reward`, it pays one of its own rows' rewards. With `best_arm` and `context` columns, a round
    shows a row, and pays the top of the range for its best arm and the bottom for any other.
    """
    low, high = check_range(reward_range)
    if context or categorical:
        table = Table(source, "problem", ["best_arm"], columns)
        numbers, categories = _context_columns(table, context, categorical, ["best_arm"])
        read = table.read(["best_arm", *categories], numbers)
        codes, labels = read.labels["best_arm"]
        contexts, _ = _contexts(read, numbers, categories)
        problem = BanditProblem.of_classes(contexts, labels.values[codes])
        return replace(problem, reward_range=(low, high))

    table = Table(source, "problem", ["arm"], columns)
    asked = {name_key(name) for name in columns or ()}
    both = "mean", "reward"
    kinds = [kind for kind in both if kind in asked] or list(filter(table.has, both))
    if len(kinds) != 1:
        raise InputError(
            f"{table.name} needs either a column 'mean', with a row for each arm, or a column "
            "'reward' of observed rewards. Name one: --column mean=YOURS (columns= in Python)."
        )
    read = table.read(["arm"], kinds)
    (codes, labels), values = read.labels["arm"], read.numbers[kinds[0]]
    if len(outside := np.flatnonzero((values < low) | (values > high))):
        raise read.fault(outside[0], reward_fault(values[outside[0]], (low, high)))
    counts = np.bincount(codes)
    groups = np.split(values[np.lexsort((values, codes))], counts.cumsum()[:-1])
    if kinds == ["reward"]:
        by_arm = dict(zip(labels, groups, strict=True))
        return BanditProblem.of_rewards(by_arm, reward_range=(low, high))
    if counts.max() > 1:
        row = np.flatnonzero(codes == counts.argmax())[1]
        raise read.fault(row, f"arm {labels[codes[row]]!r} has a mean already; keep one row.")
    return BanditProblem.of_means(np.concatenate(groups), arms=labels, reward_range=(low, high))


def _context_columns(
    table: Table, context: Sequence[str], categorical: Collection[str], outcomes: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the context's columns of numbers, and those of categories."""
    coded = {table.header(name): name for name in as_list(categorical)}
    by_header = {table.header(name): name for name in as_list(context)} | coded
    for outcome in outcomes:
        if (header := table.header(outcome)) in by_header:
            raise InputError(f"{header!r} is the {outcome}, so it cannot be part of the context.")
    categories = [name for key, name in by_header.items() if key in coded or table.is_text(name)]
    return [name for name in by_header.values() if name not in categories], categories


def _contexts(
    read: Records, numbers: Sequence[str], categories: Sequence[str]
) -> tuple[Floats, tuple[Feature, ...]]:
    """Return the numbers as they are, then a feature of 0 or 1 for each category."""
    features: list[Feature] = [(name, None) for name in numbers]
    starts = []
    for name in categories:
        if len(labels := read.labels[name].labels) > _MOST_CATEGORIES:
            raise InputError(
                f"{read.table.name}: {name} has {len(labels):,} different values, and the limit "
                f"for categories is {_MOST_CATEGORIES:,}. Group them, or leave the column out."
            )
        starts.append(len(features))
        features += [(name, label_key(label)) for label in labels]
    job = f"A context of {len(features):,} features"
    require_memory(24.0 * read.n_rows * len(features), job, "Use fewer columns or categories.")
    contexts = np.zeros((read.n_rows, len(features)))
    for position, name in enumerate(numbers):
        contexts[:, position] = read.numbers[name]
    for start, name in zip(starts, categories, strict=True):
        contexts[np.arange(read.n_rows), start + read.labels[name].codes.astype(np.int64)] = 1
    return check_contexts(contexts), tuple(features)
