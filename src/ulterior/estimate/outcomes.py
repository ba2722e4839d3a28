"""What a counterfactual is made of: two worlds, their outcomes, and those who live in them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.types import Floats
from ulterior.model.labels import LabelColumn

Over: TypeAlias = Literal["long-run", "episode", "step", "observed", "demand", "discounted"]
"""What shares and totals are taken over."""

Amounts: TypeAlias = dict[str, Any]
"""Numbers and arrays that add up over a population. One of them is the "value"."""


class Member(NamedTuple):
    """One kind of decider in a population.

    Attributes:
        parameters: Its weights on the model's features, then whatever was fitted with them.
        share: Of the population; or of each observation in the fit's sample, if that differs.
    """

    parameters: Floats
    share: float | Floats


class Newcomers(NamedTuple):
    """Deciders other than the fitted ones, such as the rows of a demand.

    Attributes:
        column: Gives each one's label in a column, or None if they lack it.
    """

    weights: Floats
    column: Callable[[str], LabelColumn | None]


ANYONE = Newcomers(np.ones(1), lambda _: None)


class Outcome(NamedTuple):
    """Named totals, the first of which is "value"; and columns for each state or link, or step."""

    totals: dict[str, float]
    places: Mapping[str, Floats] = {}
    caveats: tuple[str, ...] = ()
    curves: Mapping[str, Floats] = {}

    def sizes(self) -> list[tuple[str, int]]:
        """Return the name and the length of each part of `numbers`."""
        columns = [*self.curves.items(), *self.places.items()]
        return [(name, 1) for name in self.totals] + [(name, len(of)) for name, of in columns]

    def numbers(self) -> Floats:
        """Return the totals, the curves and the places, end to end."""
        totals = [*self.totals.values()]
        return np.concatenate([totals, *self.curves.values(), *self.places.values()])


def named(prefix: str, names: Iterable[Any], values: Floats) -> dict[str, Any]:
    """Return parts of an `Outcome`: "share of" each action, or the "total" of each feature."""
    return {f"{prefix} {name}": value for name, value in zip(names, values, strict=True)}


class World(ABC):
    """A model in which deciders with any parameters can be put."""

    @abstractmethod
    def amounts(self, member: Member) -> Amounts:
        """Return what this member adds to the population's sums, in proportion to its share."""

    def added_up(self, members: Iterable[Member]) -> tuple[Amounts, list[float]]:
        """Return the sums of the members' `amounts`, and each one's part of the value."""
        sums: Amounts = {}
        values = []
        for amounts in map(self.amounts, members):
            sums = {name: sums[name] + amounts[name] for name in sums} if sums else amounts
            values.append(amounts["value"])
        return sums, values

    def settle(self, members: Iterable[Member]) -> None:  # noqa: B027
        """Hear who they all are before their `amounts`, in case they crowd each other."""

    def outcome(self, amounts: Amounts) -> Outcome:
        """Return what follows from those sums, such as ratios. By default they are the totals."""
        return Outcome(amounts)

    def behaviour(self, parameters: Floats) -> dict[str, Any]:
        """Return a member's `policy`, or its route `model`."""
        return {}


class Counterfactual(NamedTuple):
    """The world as it was fitted, and after a change.

    Attributes:
        parameters: The fitted weights, followed by whatever was fitted with them.
        places: The header and the labels of the states or links, if outcomes have any.
        steps: Likewise for the steps of their curves.
        newcomers: Those who live in the worlds; or None for the fitted observations. Where more
            is known of them than of `ANYONE`, a member may have a share of each.
        nudged: If more than the weights are `uncertain`, yields the parameters after a step of a
            given length along each axis of their covariance: first along the weights' own.
    """

    before: World
    after: World
    over: Over
    parameters: Floats
    places: Mapping[str, Any] = {}
    steps: Mapping[str, Any] = {}
    newcomers: Newcomers | None = ANYONE
    nudged: Callable[[float], Iterable[Floats]] | None = None
    uncertain: str = "the weights"
    is_one_shot: bool = False
