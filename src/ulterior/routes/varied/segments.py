"""Journeys in segments, within each of which every arc has the same features.

A feature is a product of up to three parts: one of the network alone, as `length`; one of the
traveller alone, as `income`; and one that is joint, as `link_size`. The first is a column of the
design, and the second a number for each segment. A joint part spreads that column into one for each
link, or turn, and then it too is a number for each column and segment. So a segment's rewards are

    design @ (multipliers × each column's weight).
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from ulterior.core.arrays import combined
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.estimate.conditioning import Design
from ulterior.model.expressions import Column, Rows, take
from ulterior.model.labels import LabelColumn
from ulterior.routes.attributes import LINK_SIZE, network_rows
from ulterior.routes.engine.journeys import NONE, Journeys
from ulterior.routes.features import RouteFeatures
from ulterior.routes.travellers import Travellers

_MOST_ENTRIES_TO_CONDITION = 20_000_000


class Segments:
    """The segments of some journeys.

    Args:
        link_size: Returns each link's size, with a column for each of some journeys.

    Attributes:
        of: Each journey's segment.
        design: Each arc's features, apart from what differs among segments.
        owners: The weight that each column of the design belongs to.
    """

    def __init__(
        self,
        features: RouteFeatures,
        journeys: Journeys,
        travellers: Travellers,
        link_size: Callable[[Ints], Floats] | None,
    ) -> None:
        features.check(travellers)
        self._features, self._travellers, self._link_size = features, travellers, link_size
        self._factors, self._factor_of = _factors(features, travellers, journeys.design.shape[1])
        self._joint = features.part(travellers.network, "joint")
        self._by_turn = {
            at: features.is_of_turns(travellers.network, self._joint.uses(at))
            for at, term in enumerate(self._joint.terms)
            if term
        }
        self.design, self.owners = self._spread(journeys)
        self.of = self._keys(self._factors)

    def multipliers(self, journeys: Ints) -> Floats:
        """Return those of each column of the design, in the segment of each of these journeys."""
        factors = self._factors[journeys].T
        pairs = cache(lambda by_turn: self._pairs(by_turn, journeys))
        blocks = [
            next(self._joint.columns(pairs(by_turn), [at])).reshape(-1, len(journeys))
            * factors[self._factor_of[at]]
            for at, by_turn in self._by_turn.items()
        ]
        return np.vstack([factors[self._factor_of], *blocks])

    def but_for_one_number(self) -> tuple[Ints, Floats]:
        """Return the segments without the travellers' part that has most values; and that part."""
        at = np.argmax([len(np.unique(factor)) for factor in self._factors.T])
        others = np.where(np.arange(self._factors.shape[1]) == at, 1, self._factors)
        return self._keys(others), self._factors[:, at]

    def _spread(self, journeys: Journeys) -> tuple[Sparse, Ints]:
        design, network = journeys.design, journeys.network
        owners = [np.arange(design.shape[1])]
        if not self._by_turn:
            return design, owners[0]
        blocks = [design.multiply(~np.isin(owners[0], list(self._by_turn)))]
        for at, by_turn in self._by_turn.items():
            rows = journeys.arc_turns if by_turn else journeys.arc_links
            arcs, count = np.flatnonzero(rows != NONE), network_rows(network, by_turn).count
            entries = design[:, [at]].toarray()[arcs, 0], (arcs, rows[arcs])
            blocks.append(sparse.csr_array(entries, (len(rows), count)))
            owners.append(np.full(count, at))
        design = sparse.hstack(blocks, format="csr")
        design.eliminate_zeros()
        return design, np.concatenate(owners)

    def _keys(self, factors: Floats) -> Ints:
        travellers, features = self._travellers, self._features
        keys: list[Any] = [*factors.T]
        names = {features.variable(name) for name in self._joint.uses()}
        if LINK_SIZE in names and features.reference is not None:
            names |= {*features.reference.variables}
            keys += travellers.ends
        for name in sorted(filter(None, names - {LINK_SIZE})):
            if features.is_paired(travellers.network, name):
                keys.append(travellers.ends[1])
            else:
                column = travellers.column(name)
                keys.append(column.codes if isinstance(column, LabelColumn) else column)
        return combined(keys[1:], len(travellers))[1]

    def _pairs(self, by_turn: bool, journeys: Ints) -> Rows:
        """Return a row for each link, or turn, and each of these journeys."""
        network, count = self._travellers.network, len(journeys)
        own = network_rows(network, by_turn)

        @cache
        def column(name: str) -> Column:
            if (variable := self._features.variable(name)) is None:
                return take(own.column(name), np.repeat(np.arange(own.count), count))
            if not self._features.is_paired(network, variable):
                return take(self._travellers.column(variable), np.tile(journeys, own.count))
            block = self._paired(variable, journeys)
            return (block[network.turns[1]] if by_turn else block).ravel()

        def place(row: Any) -> str:
            return f"{own.place(row // count)}, {self._travellers.place(journeys[row % count])}"

        return Rows(own.count * count, column, place)

    def _paired(self, name: str, journeys: Ints) -> Floats:
        network, place = self._travellers.network, self._travellers.places[1]
        if (table := network.by_destination) is None or name not in table.attributes:
            assert self._link_size is not None
            return self._link_size(journeys)
        destinations = self._travellers.ends[1][journeys]
        if (table.place, place) == ("node", "link"):
            destinations = network.link_ends("A table by destination node")[1][destinations]
        elif table.place != place:
            raise InputError(f"{name} is given by destination link, so trips must end on links.")
        return table.block(name, len(network.links), destinations)


def _factors(
    features: RouteFeatures, travellers: Travellers, n_weights: int
) -> tuple[Floats, Ints]:
    """Return the travellers' distinct parts, with 1 as the first; and each weight's among them."""
    recipe = features.part(travellers.network, "traveller")
    terms = list(dict.fromkeys([(), *recipe.terms]))
    factor_of = np.zeros(n_weights, np.int64)
    factor_of[: len(recipe.terms)] = [terms.index(term) for term in recipe.terms]
    rows = travellers.rows(np.arange(len(travellers)))
    columns = recipe.columns(rows, [recipe.terms.index(term) for term in terms[1:]])
    return np.column_stack([np.ones(rows.count), *columns]), factor_of


def across_travellers(
    design: Design, features: RouteFeatures, travellers: Travellers | None
) -> Design:
    """Return a design with the inner products that `design` has, on average over the travellers.

    A feature that this cannot follow is left at zero, and so is never conditioned.
    """
    matrix, idle = design
    if travellers is not None:
        factors, factor_of = _factors(features, travellers, matrix.shape[1])
        root = np.asarray(np.linalg.qr(factors / np.sqrt(len(factors)), mode="r"))
        if len(root) * matrix.nnz <= _MOST_ENTRIES_TO_CONDITION:
            is_known = [not term for term in features.part(travellers.network, "joint").terms]
            root = root[:, factor_of] * root[0, 0] * is_known  # Its corner is ±1.
            matrix = sparse.vstack([matrix.multiply(row) for row in root], "csr")
            return Design(
                matrix, idle if idle is None else np.pad(idle, (0, matrix.shape[0] - len(idle)))
            )
    return Design(matrix.multiply(~features.differs).tocsr(), idle)
