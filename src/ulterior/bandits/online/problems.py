"""The problems on which bandits are simulated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ulterior.bandits.checks import Arms, check_arms, check_contexts
from ulterior.core.arrays import as_floats, offsets_of
from ulterior.core.checks import Range, check_range, reward_fault
from ulterior.core.errors import InputError
from ulterior.core.frames import headers_of, is_frame, is_pandas, same_rows
from ulterior.core.types import Floats, Ints
from ulterior.model.checking.alignment import by_header, by_label
from ulterior.model.labels import labels_of_rows


@dataclass(frozen=True, eq=False)
class BanditProblem:
    """Arms and how they pay. Build one with `of_means`, `of_rewards` or `of_classes`.

    Attributes:
        means: Each arm's mean reward, scaled to [0, 1], in each context: (contexts, arms).
        contexts: Each round shows one of these rows, drawn at random.
        pool: Observed rewards to draw from, scaled, arm after arm as `offsets` divides them. If
            there are none, a reward is one end of the range or the other.
    """

    arms: list[Any]
    reward_range: Range
    means: Floats
    contexts: Floats
    pool: Floats
    offsets: Ints

    @classmethod
    def of_means(
        cls,
        means: Any,
        contexts: Any = None,
        *,
        arms: Arms | None = None,
        reward_range: Range = (0.0, 1.0),
    ) -> Self:
        """Return arms that pay the top or the bottom of the range, such as a click or none.

        `means` is {arm: mean}, a list or, with `contexts`, an array of shape (contexts, arms).
        """
        if is_frame(means):
            means, contexts = same_rows({"means": means, "contexts": contexts})
            arms = check_arms(headers_of(means) if arms is None else arms)
            means = by_header("means", means, "arm", arms)
        elif isinstance(means, Mapping) or is_pandas(means):
            arms = check_arms(list(means.keys()) if arms is None else arms)
            means = by_label("means", means, {"arm": arms})
        rows = np.empty((1, 0)) if contexts is None else check_contexts(contexts).copy()
        table = np.atleast_2d(_scaled("means", means, reward_range))
        labels = check_arms(table.shape[-1] if arms is None else arms)
        if table.shape != (len(rows), len(labels)) or not table.size:
            raise InputError(
                f"means has shape {np.shape(means)}; give one for each of {len(labels):,} arms"
                + ("." if contexts is None else f" in each of {len(rows):,} contexts.")
            )
        no_pool = np.empty(0), np.zeros(1, np.int64)
        return cls(labels, check_range(reward_range), table, rows, *no_pool)

    @classmethod
    def of_rewards(cls, rewards: Mapping[Any, Any], *, reward_range: Range = (0.0, 1.0)) -> Self:
        """Return arms that each pay one of their observed rewards: {arm: rewards}."""
        rewards = dict(rewards.items())
        labels = check_arms(list(rewards))
        pools = [_scaled(f"Arm {arm!r}", rewards[arm], reward_range).ravel() for arm in rewards]
        sizes = np.array([len(pool) for pool in pools])
        if not sizes.all():
            raise InputError(f"Arm {labels[sizes.argmin()]!r} has no rewards to draw from.")
        means = np.array([[pool.mean() for pool in pools]])
        pooled = np.concatenate(pools), offsets_of(sizes)
        return cls(labels, check_range(reward_range), means, np.empty((1, 0)), *pooled)

    @classmethod
    def of_classes(cls, contexts: Any, classes: Iterable[Any]) -> Self:
        """Return labelled data as a bandit problem: naming a row's class pays 1, any other 0."""
        contexts, classes = same_rows({"contexts": contexts, "classes": classes})
        arms, codes = np.unique(labels_of_rows("classes", classes), return_inverse=True)
        return cls.of_means(codes[:, None] == np.arange(len(arms)), contexts, arms=arms)


def _scaled(name: str, rewards: Any, reward_range: Range) -> Floats:
    values, (low, high) = as_floats(name, rewards), check_range(reward_range)
    if len(outside := values[~((low <= values) & (values <= high))]):
        raise InputError(f"{name}: {reward_fault(outside[0], (low, high))}")
    return np.ascontiguousarray((values - low) / (high - low))
