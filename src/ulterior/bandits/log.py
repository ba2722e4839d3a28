"""Arms, contexts and logged decisions, checked; and the reward vectors made from a log."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ulterior.core.arrays import as_floats, frozen, grouped, spread_order
from ulterior.core.checks import Range, check_count, check_range, reward_fault
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.frames import headers_of, is_frame, is_pandas, same_rows
from ulterior.core.resources import require_memory
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Ints, Seed
from ulterior.model.labels import Labels, labels_of_rows
from ulterior.model.policies.encoding import as_column

Arms: TypeAlias = int | Iterable[Any]
"""A number of arms, which are then labelled from 0, or their labels."""


LARGEST_CONTEXT = 1e100
"""Beyond this, the sums of squares in a regression could overflow."""

Feature: TypeAlias = tuple[str, str | None]
"""A column's name and, if the feature is 1 where that column holds a certain text, the text."""

LOG_COLUMNS = "arm", "reward", "propensity"
SMALLEST_PROPENSITY = 1e-100


def check_arms(arms: Arms) -> list[Any]:
    """Return the arms' distinct labels, as plain Python values."""
    if isinstance(arms, str) or not isinstance(arms, Iterable):
        count = check_count("The number of arms", arms)
        require_memory(500.0 * count, f"A bandit with {count:,} arms", "Use fewer.")
        return list(range(count))
    labels = [label.item() if isinstance(label, np.generic) else label for label in arms]
    if not labels:
        raise InputError("There are no arms; give at least one.")
    for label in labels:
        if not isinstance(label, str | int | float) or label != label:
            raise InputError(f"The arm {label!r} is not a label; use text or a number.")
    Labels.of(labels, len(labels), "arm")
    return labels


def names_in(contexts: Any) -> list[str] | None:
    """Return the features' names in a frame, a Series or a mapping, or in a list of such rows."""
    keys = _keys_of(contexts[0] if isinstance(contexts, list | tuple) and contexts else contexts)
    return None if keys is None else list(map(str, keys))


def _keys_of(values: Any) -> list[Any] | None:
    if is_frame(values):
        keys = headers_of(values)
    elif isinstance(values, Mapping) or is_pandas(values):
        keys = list(values.keys())
    else:
        return None
    return None if keys == list(range(len(keys))) else keys  # pandas' own count names nothing.


def in_order(context: Any, names: Sequence[str] | None) -> Any:
    """Return a context's values, or a frame's columns, in the order of `names` if it has names."""
    if (keys := _keys_of(context)) is None:
        return list(context.values()) if isinstance(context, Mapping) else context
    if len(by_name := {str(key): key for key in keys}) < len(keys):
        raise InputError("The context names a feature twice. Keep one.")
    if missing := [name for name in names or () if name not in by_name]:
        raise InputError(
            f"The context lacks {listing(map(repr, missing))}; it has {listing(map(repr, keys))}."
        )
    return [context[by_name[name]] for name in names or by_name]


def check_contexts(
    contexts: Any, n_features: int | None = None, names: Sequence[str] | None = None
) -> Floats:
    """Return `contexts` as an array of finite numbers with one row for each decision.

    If they name their features, those in `names` are taken, in that order.
    """
    if (own := names_in(contexts)) and isinstance(contexts, list | tuple):
        contexts = [in_order(row, names or own) for row in contexts]
    elif own and np.ndim(next(iter(columns := in_order(contexts, names)))):
        named = zip(names or own, columns, strict=True)
        contexts = as_floats("contexts", [as_floats(*each) for each in named]).T
    rows = as_floats("contexts", contexts)
    if rows.ndim != 2 or n_features not in (None, rows.shape[1]):
        expected = "features" if n_features is None else n_features
        raise InputError(f"contexts has shape {rows.shape}; expected (decisions, {expected}).")
    if not (usable := np.abs(rows) < LARGEST_CONTEXT).all():
        row, feature = np.argwhere(~usable)[0]
        raise InputError(
            f"Feature {feature} of context {row} is {rows[row, feature]}; "
            f"give a number smaller than {LARGEST_CONTEXT:g}."
        )
    return np.ascontiguousarray(rows)


class RewardVectors(NamedTuple):
    """What an oracle learns from: for each context, r̂[a] = r / p at the arm taken, and 0 elsewhere.

    Over the draw of the arm, r̂'s mean is the vector of all the arms' mean rewards. The vectors
    are kept by their parts, and `dense` spells them out. Rewards are scaled to [0, 1].
    """

    contexts: Floats
    actions: Ints
    rewards: Floats
    weights: Floats
    arms: Labels

    def dense(self) -> Floats:
        """Return the vectors as an array of shape (decisions, arms)."""
        vectors = np.zeros((len(self.actions), len(self.arms)))
        vectors[np.arange(len(vectors)), self.actions] = self.rewards * self.weights
        return vectors

    def rows_by_arm(self) -> list[Ints]:
        """Return, for each arm, the rows in which it was taken."""
        starts, rows = grouped(self.actions, len(self.arms))
        return list(np.split(rows, starts[1:-1]))


@dataclass(frozen=True, eq=False, repr=False)
class Log(Exportable):
    """Decisions with their rewards and propensities. Build one with `Log.of`.

    Attributes:
        actions: The arm taken in each decision, as an index into `arms`.
        propensities: The probability with which it was taken.
        contexts: What was known beforehand, of shape (decisions, features); perhaps no features.
        features: Where each feature came from, if the contexts were named.
        clusters: A number for each decision's user, or whatever else makes several alike.
    """

    arms: Labels
    actions: Ints
    rewards: Floats
    propensities: Floats
    contexts: Floats
    reward_range: Range
    features: tuple[Feature, ...] | None = None
    clusters: Ints | None = None

    @classmethod
    def of(
        cls,
        actions: Iterable[Any],
        rewards: Any,
        propensities: Any,
        contexts: Any = None,
        *,
        arms: Arms | None = None,
        reward_range: Range = (0.0, 1.0),
        feature_names: Sequence[str] | None = None,
        clusters: Any = None,
    ) -> Self:
        """Return a checked log. `actions` are arms' labels, and `arms` defaults to those seen.

        Where one user has several rows, give each row's user in `clusters`.
        """
        given = {"actions": actions, "rewards": rewards, "propensities": propensities}
        given |= {"contexts": contexts, "clusters": clusters}
        actions, rewards, propensities, contexts, clusters = same_rows(given)
        taken = labels_of_rows("actions", actions)
        if not len(taken):
            raise InputError("The log has no decisions.")
        seen, codes = np.unique(taken, return_inverse=True)
        names = check_arms(seen if arms is None else arms)
        labels = Labels.of(names, len(names), "arm")
        indices = np.array([labels.index(label, "arm") for label in seen.tolist()])
        headers = names_in(contexts)
        feature_names = headers if feature_names is None else list(map(str, feature_names))
        # Other names than the frame's own replace them, and its own in another order pick them.
        picked = feature_names if set(feature_names or ()) == set(headers or ()) else None
        rows = np.empty((len(taken), 0))
        if contexts is not None:
            rows = check_contexts(contexts, names=picked).copy()
        if clusters is not None:
            clusters = np.unique(as_column("clusters", clusters), return_inverse=True)[1]
        return cls(
            labels,
            frozen(indices[codes]),
            frozen(as_floats("rewards", rewards).copy()),
            frozen(as_floats("propensities", propensities).copy()),
            frozen(rows),
            check_range(reward_range),
            None if feature_names is None else tuple((name, None) for name in feature_names),
            clusters,
        ).checked()

    def checked(self, place: Callable[[int], str] = "Row {} of the log".format) -> Self:
        """Return this log, or raise an error that names the `place` of its first bad row."""
        for name, column in self._columns().items():
            if (shape := column.shape[: 1 if name == "contexts" else None]) != (len(self),):
                raise InputError(f"There are {len(self):,} actions, but {name} has shape {shape}.")
        if self.features is not None and len(self.features) != self.contexts.shape[1]:
            raise InputError(
                f"There are {self.contexts.shape[1]} features but {len(self.features)} names."
            )
        low, high = self.reward_range
        if not (valid := (low <= self.rewards) & (self.rewards <= high)).all():
            row = int(valid.argmin())
            raise InputError(f"{place(row)}: {reward_fault(self.rewards[row], (low, high))}")
        valid = (self.propensities >= SMALLEST_PROPENSITY) & (self.propensities <= 1)
        if not valid.all():
            row = int(valid.argmin())
            raise InputError(
                f"{place(row)}: the propensity is {self.propensities[row]:g}. Give the probability "
                "with which the logged arm was chosen: above 0, and at most 1."
            )
        return self

    def __len__(self) -> int:
        return len(self.actions)

    def table(self) -> Columns:
        """Return a row for each decision. Unnamed features are the columns x0, x1 and so on."""
        values = self.arms.values[self.actions], self.rewards, self.propensities
        columns: dict[str, Any] = dict(zip(LOG_COLUMNS, values, strict=True))
        features = self.features or [(f"x{n}", None) for n in range(self.contexts.shape[1])]
        for (name, level), feature in zip(features, self.contexts.T, strict=True):
            column = f"{name} (context)" if name in LOG_COLUMNS else name
            if level is None:
                columns[column] = np.ascontiguousarray(feature)
            else:
                columns[column] = np.where(feature == 1, level, columns.get(column, ""))
        return columns if self.clusters is None else columns | {"cluster_id": self.clusters}

    def title(self) -> str:
        return repr(self)

    def __repr__(self) -> str:
        sizes = len(self), len(self.arms), self.contexts.shape[1]
        return f"Log({', '.join(map(counted, sizes, ('decision', 'arm', 'feature')))})"

    def take(self, rows: Ints | slice) -> Self:
        """Return the log of only these rows."""
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def _columns(self) -> dict[str, Any]:
        names = "actions", "rewards", "propensities", "contexts", "clusters"
        return {name: column for name in names if (column := getattr(self, name)) is not None}

    def split(self, cuts: Sequence[float], seed: Seed) -> list[Ints]:
        """Return the rows of random parts that end at these shares, and then the rest.

        Clusters stay whole. Arms and rewards play no part, and nor does the order of the rows if
        their contexts differ.
        """
        if self.clusters is not None:
            names, units = np.unique(self.clusters, return_inverse=True)
            ranks = spread_order(len(names), seed).argsort()[units]
            order = ranks.argsort(kind="stable")
            ends = ranks[order].searchsorted(np.ceil(np.multiply(cuts, len(names))))
            return np.split(order, ends)
        mix = np.random.default_rng(0).random(self.contexts.shape[1])
        order = np.einsum("nd,d->n", self.contexts, mix).argsort(kind="stable")
        ends = np.ceil(np.multiply(cuts, len(self))).astype(np.int64)
        return np.split(order[spread_order(len(self), seed)], ends)

    @property
    def scaled_rewards(self) -> Floats:
        """The rewards on the scale [0, 1]."""
        low, high = self.reward_range
        return (self.rewards - low) / (high - low)

    def reward_vectors(self) -> RewardVectors:
        """Return the classification problem to which learning from this log reduces."""
        weights = 1 / self.propensities
        return RewardVectors(self.contexts, self.actions, self.scaled_rewards, weights, self.arms)
