"""The distribution of random weights, and the quasi-random draws that integrate over it.

With z standard normal and L lower triangular, a normal weight is b + (L z), and a log-normal one is
b · exp(L z). The parameters are every feature's b, and then the cells of L.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax, ndtri

from ulterior.analyse.populations.mixture import Components
from ulterior.core.types import Bools, Floats, Ints

_MOST_GROWTH = 25.0  # Only a line search goes so far, and it must not overflow.


class Draws(NamedTuple):
    """Points z, shape (draws, k), whose weighted mean stands for that over a standard normal."""

    points: Floats
    log_shares: Floats


@lru_cache(maxsize=8)
def normal_draws(count: int, dimensions: int, seed: int) -> Draws:
    """Return scrambled Sobol points, whose mean and covariance are made exact.

    They spread wider than the normal, and are weighted back to it. The integrand then vanishes
    toward the cube's faces, where quasi-random points otherwise lose most of their advantage.
    """
    from scipy.stats import qmc

    cube = qmc.Sobol(dimensions, rng=seed).random_base2((count - 1).bit_length())[:count]
    narrow = ndtri((cube.argsort(axis=0).argsort(axis=0) + 0.5) / count)
    points = narrow * (1 + 0.5 / dimensions**0.5)
    shares = np.exp(log_shares := log_softmax(np.sum(narrow**2 - points**2, axis=1) / 2))
    points -= shares @ points
    sizes, axes = np.linalg.eigh(points.T @ (shares[:, None] * points))
    return Draws(points @ (axes / np.sqrt(sizes)) @ axes.T, log_shares)


@dataclass(frozen=True)
class Tastes:
    """Which of the features have random weights, and of what form.

    Attributes:
        random: Their places among the `features`; and `is_log`, which of them are log-normal.
    """

    features: tuple[str, ...]
    random: Ints
    is_log: Bools
    correlated: bool

    @cached_property
    def cells(self) -> tuple[Ints, Ints]:
        """Those of L that are fitted: the diagonal, and then any below it."""
        diagonal = np.arange(len(self.random))
        below = np.tril_indices(len(diagonal) if self.correlated else 0, -1)
        return np.append(diagonal, below[0]), np.append(diagonal, below[1])

    @cached_property
    def rows(self) -> Ints:
        """The feature that each parameter bears on."""
        return np.append(np.arange(len(self.features)), self.random[self.cells[0]])

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those of the `moments`."""
        own = [self.features[at] for at in self.random]
        spreads = (
            f"{own[i]} [sd]" if i == j else f"{own[j]}, {own[i]} [correlation]"
            for i, j in zip(*self.cells, strict=True)
        )
        return *self.features, *spreads

    def split(self, parameters: Any) -> tuple[Any, Any]:
        """Return b and L."""
        root = np.zeros((len(self.random),) * 2, parameters.dtype)
        root[self.cells] = parameters[len(self.features) :]
        return parameters[: len(self.features)], root

    def weights(self, parameters: Floats, points: Floats) -> Floats:
        """Return every feature's weight at each of the points z."""
        return self.components(Draws(points, points[:, 0]), parameters).weights

    def components(self, draws: Draws, parameters: Floats) -> Components:
        """Return the mixture that has a component at each of the draws."""
        (centre, root), z = self.split(parameters), draws.points
        logs, shifts = self.random[self.is_log], z @ root.T
        growth = np.ones((len(z), len(centre)))
        growth[:, logs] = np.exp(np.minimum(shifts[:, self.is_log], _MOST_GROWTH))
        weights = centre * growth
        weights[:, self.random] += shifts * ~self.is_log
        # A cell of L multiplies a log-normal weight's every derivative by its own z.
        rates = np.hstack([0 * growth, z[:, self.cells[1]]])
        is_log = np.isin(self.rows, logs)
        slopes = np.where(is_log, weights[:, self.rows], 1) * rates
        slopes[:, : len(centre)] = growth

        def bend(pulls: Floats, _sizes: Floats) -> Floats:
            products = rates.T @ (pulls[:, self.rows] * slopes)
            lower = np.tril(products * is_log * np.equal.outer(self.rows, self.rows))
            return np.asarray(lower + np.tril(lower, -1).T)

        return Components(weights, draws.log_shares, self.rows, slopes, 0 * slopes, bend)

    def moments(self, parameters: Any) -> Any:
        """Return what is reported: each weight's mean, the deviations, and the correlations.

        A correlation is that of the normal variables, which for a log-normal weight is its log.
        """
        (means, root), (i, j) = self.split(parameters.copy()), self.cells
        covariance, logs = root @ root.T, self.random[self.is_log]
        deviations = np.sqrt(variances := covariance.diagonal())
        spreads = covariance[i, j] / (deviations[i] * deviations[j] + 1e-300)
        means[logs] *= np.exp(variances[self.is_log] / 2)
        sizes = means[logs] * np.sign(means[logs].real)
        deviations[self.is_log] = sizes * np.sqrt(np.expm1(variances[self.is_log]))
        return np.concatenate([means, deviations, spreads[len(deviations) :]])

    def jacobian(self, parameters: Floats) -> Floats:
        """Return that of `moments`, by complex steps, which lose nothing to rounding."""
        steps = 1e-40j * np.eye(len(parameters))
        return np.column_stack([self.moments(parameters + step).imag * 1e40 for step in steps])

    def parameters(self, moments: Floats) -> Floats:
        """Return the parameters that have these `moments`."""
        (centre, spreads), logs = self.split(moments.copy()), self.random[self.is_log]
        deviations = spreads.diagonal().copy()
        variances = np.log1p((deviations[self.is_log] / centre[logs]) ** 2)
        deviations[self.is_log], centre[logs] = (
            np.sqrt(variances),
            centre[logs] / np.exp(variances / 2),
        )
        np.fill_diagonal(spreads, 1)
        sizes, axes = np.linalg.eigh(spreads)  # A nudge may take correlations past what can be.
        root = np.linalg.cholesky((axes * np.maximum(sizes, 1e-12)) @ axes.T)
        return np.append(centre, (deviations[:, None] * root)[self.cells])

    def ratio_moments(self, parameters: Floats, per: int) -> tuple[Floats, Floats]:
        """Return the mean and deviation of each weight over that of `per`, which is not normal.

        Dividing by exp(v · z) tilts the normal: it moves z to z − v, and scales by exp(v · v / 2).
        """
        centre, root = self.split(parameters)
        tilt, variances = (self.random == per) @ root, np.sum(root**2, axis=1)
        powers = []
        for n in (1, 2):
            own, shifts = centre[self.random], -n * root @ tilt
            normal = (own + shifts) ** n + (n - 1) * variances
            each = centre**n
            logs = own**n * np.exp(self.is_log * (n * shifts + n**2 * variances / 2))
            each[self.random] = np.where(self.is_log, logs, normal)
            powers.append(each * np.exp(n**2 * tilt @ tilt / 2) / centre[per] ** n)
        return powers[0], np.sqrt(np.maximum(powers[1] - powers[0] ** 2, 0))
