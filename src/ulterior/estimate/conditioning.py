"""Fits features that are nearly combinations of others as what little they add to them.

A date or a northing is almost a multiple of the constant. A Hessian squares that likeness, and
then rounding hides the difference. So the multiple is subtracted first: with Φ T in place of the
features Φ the model is the same, and its weights u give those of Φ as w = T u.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from ulterior.core.arrays import dense
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.objective import MOST_WEIGHTS_FOR_MATRIX
from ulterior.model.expressions import LARGEST

_ALIKE = 1e-2  # A feature is rewritten if the others give all but this share of its size.
_ROUNDING = 1e-14
_ROUNDS = 3  # A year, its square and its cube take one each.


@dataclass(frozen=True)
class Conditioning:
    """Subtractions among features, to be made in order.

    Attributes:
        changes: Each is a feature, those to subtract from it and their multiples. The source −1 is
            a reward that changes no choice.
        least_left: The smallest share of its size that any feature kept.
    """

    changes: tuple[tuple[int, Ints, Floats], ...] = ()
    least_left: float = 1.0

    @classmethod
    def of(cls, design: "Design", usable: Bools) -> Self:
        """Return the subtractions that the features need.

        Args:
            usable: Which may be subtracted from others. Their weights then change, so they must be
                neither fixed nor penalised.
        """
        (matrix, idle), watched = design, np.arange(len(usable))
        if len(watched) > MOST_WEIGHTS_FOR_MATRIX:
            filled = np.asarray((matrix != 0).sum(axis=0))
            watched = np.argsort(-filled, kind="stable")[:MOST_WEIGHTS_FOR_MATRIX]
            matrix = matrix[:, watched]
        names, sources = np.append(watched, -1), np.append(usable[watched], True)
        changes, least, sizes = [], 1.0, None
        for _ in range(_ROUNDS):
            products = Design(matrix, idle).products()
            sizes = np.sqrt(products.diagonal()) if sizes is None else sizes
            basis, alike = _split(products, sources)
            found = [
                (at, *_multiples(matrix, idle, products, sizes, basis, at)) for at in alike.tolist()
            ]
            if not (made := [change[:3] for change in found if len(change[1])]):
                break
            least = min(least, *(change[3] for change in found if len(change[1])))
            matrix = cls(tuple(made)).features(matrix, idle)
            changes += [(int(names[at]), names[used], times) for at, used, times in made]
        return cls(tuple(changes), least)

    def features(self, matrix: Any, idle: Floats | None = None) -> Any:
        """Return Φ T, dense or sparse as `matrix` is."""
        if not self.changes:
            return matrix
        matrix = matrix.copy()
        for at, used, times in self.changes:
            left = _remainder(matrix, idle, at, used, times)
            if sparse.issparse(matrix):
                matrix = matrix.tocsc()
                parts = [matrix[:, :at], sparse.csc_array(left[:, None]), matrix[:, at + 1 :]]
                matrix = sparse.hstack(parts, "csc").tocsr()
            else:
                matrix[:, at] = left
        return matrix

    def inward(self, weights: Floats) -> Floats:
        """Return the u that means the same as the features' own `weights`, or as each column."""
        weights = np.concatenate([weights, np.zeros((1, *weights.shape[1:]))])
        for at, used, times in self.changes:
            weights[used] += np.multiply.outer(times, weights[at])
        return weights[:-1]

    def outward(self, weights: Floats) -> Floats:
        """Return T `weights`, for a vector or for each column."""
        weights = np.concatenate([weights, np.zeros((1, *weights.shape[1:]))])
        for at, used, times in reversed(self.changes):
            weights[used] -= np.multiply.outer(times, weights[at])
        return weights[:-1]

    def stacked(self, index: Ints) -> Self:
        """Return the same subtractions for several sets of weights; set k stands at `index[k]`."""
        changes, places = [], np.pad(index, ((0, 0), (0, 1)), constant_values=-1)
        for at, used, times in self.changes:
            for target in np.unique(index[:, at]).tolist():
                sources, first = np.unique(
                    places[index[:, at] == target][:, used], return_index=True
                )
                changes.append((target, sources, times[first % len(times)]))
        return replace(self, changes=tuple(changes))

    def restored(self, found: Estimate) -> Estimate:
        """Return an estimate of u as one of the features' own weights."""
        return found.mapped(self.outward) if self.changes else found


AS_GIVEN = Conditioning()


class Design(NamedTuple):
    """A model's features as columns, dense or sparse; and any column that changes no choice."""

    matrix: Any
    idle: Floats | None = None

    def products(self) -> Floats:
        """Return the inner products of the columns, with `idle` last."""
        matrix, idle = self
        values = matrix.data if sparse.issparse(matrix) else matrix
        if abs(extreme := max(values.max(initial=0), values.min(initial=0), key=abs)) > LARGEST:
            raise InputError(
                f"A feature reaches {extreme:g}, and a fit takes none beyond ±{LARGEST:g}. Scale "
                "it down; or if that value stands for a blank, fill it in."
            )
        inner = matrix.T @ matrix
        products = np.pad(dense(inner), (0, 1))
        if idle is not None:
            products[-1] = products[:, -1] = np.append(idle @ matrix, idle @ idle)
        return products


def _split(products: Floats, usable: Bools) -> tuple[Ints, Ints]:
    """Return usable columns that are well apart, and the columns that may lie close to those."""
    sizes = np.sqrt(products.diagonal())
    # Small columns come first, so that a constant is subtracted from a date, and not the reverse.
    order = np.lexsort((sizes, np.arange(len(sizes)) < len(sizes) - 1, ~usable))
    order = order[sizes[order] > 0]
    cosines = products[np.ix_(order, order)] / sizes[order] / sizes[order, None]
    close = np.linalg.cholesky(cosines + 1e-8 * np.eye(len(order))).diagonal() < _ALIKE
    return order[~close & usable[order]], order[close]


def _multiples(
    matrix: Any, idle: Floats | None, products: Floats, first_sizes: Floats, used: Ints, at: int
) -> tuple[Ints, Floats, float]:
    """Return the columns to subtract from column `at`, their multiples, and the share left."""
    sizes = np.sqrt(products.diagonal())
    used = np.where(used == len(sizes) - 1, -1, used)
    for _ in range(2):  # The second time, without the columns that played no part.
        times = np.zeros(len(used))
        cosines = products[np.ix_(used, used)] / sizes[used] / sizes[used, None]
        left = _remainder(matrix, idle, at, used, times)
        for _ in range(2):  # The second solve takes up the first one's rounding.
            overlaps = np.append(left @ matrix, 0 if idle is None else left @ idle)[used]
            times += np.linalg.solve(cosines, overlaps / sizes[used]) / sizes[used]
            left = _remainder(matrix, idle, at, used, times)
        size = float(np.linalg.norm(left))
        rounding = _ROUNDING * (first_sizes[at] + abs(times) @ first_sizes[used])
        # An exact combination must stay one, to be reported as unidentified. Only its bulk goes.
        is_kept = slice(None if rounding < size < _ALIKE * sizes[at] else 0)
        found = used[is_kept], times[is_kept], size / first_sizes[at]
        least = 10 * size if size > rounding else 0.1 * _ALIKE * sizes[at]
        used = used[abs(times) * sizes[used] > least]
    return found


def _remainder(matrix: Any, idle: Floats | None, at: int, used: Ints, times: Floats) -> Floats:
    mix = np.zeros(matrix.shape[1] + 1)
    mix[at], mix[used] = 1, -times
    return np.asarray(matrix @ mix[:-1] + (0 if idle is None else mix[-1] * idle))
