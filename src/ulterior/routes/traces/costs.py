"""What a route costs before any fix is seen: minus the logarithm of its prior weight."""

from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import offsets_of
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.types import Floats, Ints
from ulterior.routes.geometry import Lines
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network
from ulterior.routes.projection import lengths_of
from ulterior.routes.traces.candidates import points_along

# Round figures among those that fits to whole routes give, for cars and for bicycles.
_METRE, _JUNCTION, _RIGHT_ANGLE, _U_TURN = 0.012, 0.2, 0.55, 1.0
_METRES_FOR_A_HEADING = 20.0
_SHORTEST = 1e-3
_LONGEST_GAINFUL_ROUTE = 200  # In links.

LENGTH, RATE, HEAD_X, HEAD_Y = range(4)


class Roads(NamedTuple):
    """Link k turns onto `onto[start[k] : start[k + 1]]`, at the cost of `turn_costs`.

    Attributes:
        links: Side by side, each one's length, its cost for a metre, and its head's x and y.
        least_rate, mean_rate: The cost of a metre on the cheapest roads, and on average.
    """

    start: Ints
    onto: Ints
    turn_costs: Floats
    lengths: Floats
    links: Floats
    least_rate: float
    mean_rate: float


def roads_of(network: Network, lines: Lines, model: RouteModel | None = None) -> Roads:
    """Return the costs under a model, or else those of one who likes short, plain routes."""
    lengths, (before, after) = np.maximum(lengths_of(lines), _SHORTEST), network.turns
    if model is None:
        link_costs, turn_costs = _METRE * lengths, _plain_turn_costs(network, lines, lengths)
    else:
        link_costs, turn_costs = _model_costs(network, model)
    rates, is_open = link_costs / lengths, np.isfinite(turn_costs)
    before, after, turn_costs = before[is_open], after[is_open], turn_costs[is_open]
    _refuse_gainful_loops(before, after, turn_costs + link_costs[after], len(lengths))
    exits = np.bincount(before, minlength=len(lengths))
    typical = link_costs.sum() + np.median(turn_costs if len(before) else 0) * len(lengths)
    return Roads(
        offsets_of(exits).astype(np.uint32),
        after.astype(np.uint32),
        turn_costs,
        lengths,
        np.column_stack([lengths, rates, lines.points[lines.start[1:] - 1]]),
        max(float(np.quantile(rates, 0.01)), 0.0),
        max(float(typical / lengths.sum()), _METRE / 2),
    )


def _plain_turn_costs(network: Network, lines: Lines, lengths: Floats) -> Floats:
    (tails, heads), (before, after) = network.link_ends("Matching"), network.turns
    links, reach = np.arange(len(lengths)), np.minimum(lengths, _METRES_FOR_A_HEADING)
    leaving = points_along(lines, links, reach) - lines.points[lines.start[:-1]]
    arriving = lines.points[lines.start[1:] - 1] - points_along(lines, links, lengths - reach)
    bend = 1 - np.cos(np.arctan2(*leaving.T)[after] - np.arctan2(*arriving.T)[before])
    bend *= np.minimum(reach[before], reach[after]) > _SHORTEST  # Or it has no direction.
    goes_back = (heads[after] == tails[before]) & (bend > 1)
    has_choice = np.bincount(before, ~goes_back)[before] > 1
    return np.asarray(has_choice * (_JUNCTION + _RIGHT_ANGLE * bend) + _U_TURN * goes_back)


def _model_costs(network: Network, model: RouteModel) -> tuple[Floats, Floats]:
    """Return minus the rewards of links and turns, matched with the model's own by their labels."""
    model.features.require_plain("Matching under a model", "Give a plainer fit, or none.")
    if model.features.stretches is not None:
        raise InputError("Matching cannot follow path offsets. Give a fit without, or by turn.")
    own = model.network.links.find(network.links.values)
    if (own < 0).any():
        raise InputError(
            f"The model's network has no link {network.links[own.argmin()]!r}. Match on the "
            "network that it was fitted on."
        )
    features, (before, after) = model.features.matrices(model.network), own[network.turns]
    turns = model.network.find_turns(before, after)
    rewards = 0.0 if features.turns is None else (features.turns @ model.weights)[turns]
    is_barred = (turns < 0) | np.isin(after, model.closed)
    return -(features.links @ model.weights)[own], np.where(is_barred, np.inf, -rewards)


def _refuse_gainful_loops(before: Ints, after: Ints, costs: Floats, n_links: int) -> None:
    least = np.zeros(n_links)  # Bellman and Ford's rounds, from every link at once.
    for _ in range(_LONGEST_GAINFUL_ROUTE):
        offers = least[before] + costs
        if (offers >= least[after]).all():
            return
        np.minimum.at(least, after, offers)
    raise UnboundedError("This model rewards driving in circles, so no route is the most likely.")
