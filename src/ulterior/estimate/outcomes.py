"""What a counterfactual is made of: two worlds, their outcomes, and those who live in them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from ulterior.core.types import Floats

Over: TypeAlias = Literal["long-run", "episode", "demand", "discounted"]
"""What shares and totals are taken over."""


class Member(NamedTuple):
    """One kind of decider in a population.

    Attributes:
        parameters: Its weights on the model's features, then whatever was fitted with them.
        share: Of the population; or of each observation in the fit's sample, if that differs.
    """

    parameters: Floats
    share: float | Floats


class Outcome(NamedTuple):
    """Named totals, the first of which is "value"; and columns for each state or link."""

    totals: dict[str, float]
    places: dict[str, Floats]
    caveats: tuple[str, ...] = ()


def named(prefix: str, names: Iterable[Any], values: Floats) -> dict[str, float]:
    """Return totals for an `Outcome`: "share of" each action, or the "total" of each feature."""
    return {f"{prefix} {name}": value for name, value in zip(names, values.tolist(), strict=True)}


class Counterfactual(NamedTuple):
    """The world as it was fitted and after a change, each as a function of the `parameters`.

    Attributes:
        parameters: The fitted weights, followed by whatever was fitted with them.
        places: The header and the labels of the states or links, if outcomes have any.
        behaviour: Gives the `policy`, or the route `model`, after the change.
        nudged: If more than the weights are `uncertain`, yields the parameters after a step of a
            given length along each axis of their covariance.
    """

    before: Callable[[Floats], Outcome]
    after: Callable[[Floats], Outcome]
    over: Over
    parameters: Floats
    places: Mapping[str, Any] = {}
    behaviour: Callable[[Floats], dict[str, Any]] = lambda _: {}
    nudged: Callable[[float], Iterable[Floats]] | None = None
    uncertain: str = "the weights"
