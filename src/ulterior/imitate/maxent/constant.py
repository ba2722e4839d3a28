"""The constant that each step earns, which matters where choices decide how long episodes last.

Elsewhere a constant changes no choice, so it is natural to leave it out. Here that fixes it at 0,
and the other weights then have to explain the episodes' lengths as well.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.text import p_value
from ulterior.core.types import Floats
from ulterior.estimate.conditioning import Design
from ulterior.imitate.maxent.objective import design_of, sampled_rows
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.pairs import END

_STEPS_AHEAD = 200
_LEVEL = 0.05


class ConstantTest(NamedTuple):
    """A score test that the constant is 0. Above 0, choices prolong episodes more than expected."""

    statistic: float
    p_value: float

    @property
    def rejects(self) -> bool:
        return self.p_value < _LEVEL

    def warning(self) -> str:
        """Return what a rejection means, and the remedy."""
        chance = p_value(self.p_value)
        return (
            f"A constant for each step seems to be missing ({chance}), so these weights may be far "
            f"out, even in sign. The choices {'prolong' if self.statistic > 0 else 'shorten'} "
            "episodes more than the features explain. Fit again with --constant (constant=True in "
            "Python); or if a step is known to be free, with --no-constant (constant=False)."
        )


def needs_constant(mdp: MDP, features: Features) -> bool:
    """Return whether choices decide how long episodes last, and no mix of features counts steps."""
    if not mdp.can_end or mdp.discount == 0 or mdp.horizon == 1:
        return False
    if not _decides_length(mdp):
        return False
    ones = _ones(features)[sampled_rows(features)[1]]
    return not _spans(design_of(features, mdp), ones)


def with_constant(features: Features) -> Features:
    """Return the features and then one that is 1 for each decision, and 0 in a terminal state."""
    name = "step constant" if "constant" in features.names else "constant"
    parts = [features.matrix, _ones(features)[:, None]]
    matrix = sparse.hstack(parts, "csr") if sparse.issparse(parts[0]) else np.hstack(parts)
    return replace(features, matrix=matrix, names=(*features.names, name))


def constant_in(names: Sequence[str]) -> str | None:
    """Return the name that `with_constant` gave, if it is among these."""
    return next((name for name in ("step constant", "constant") if name in names), None)


def _ones(features: Features) -> Floats:
    pairs = features.pairs
    return np.asarray(pairs.actions != END if features.by_pair else ~pairs.terminal, np.float64)


def _decides_length(mdp: MDP) -> bool:
    """Return whether some state's actions differ in the discounted steps that they leave."""
    pairs, lengths = mdp.pairs, np.zeros(mdp.n_states)
    n_steps = mdp.horizon or _STEPS_AHEAD
    for step in reversed(range(n_steps if mdp.varies else min(n_steps, _STEPS_AHEAD))):
        after = (pairs.actions != END) + mdp.discount * (mdp.transitions_at(step) @ lengths)
        lengths = np.maximum.reduceat(after := mdp.ruling_out(after, step), pairs.offsets[:-1])
        if (lengths[pairs.states] - after).max(where=after > -np.inf, initial=0) > 1e-9:
            return True
    return False


def _spans(design: Design, column: Floats) -> bool:
    """Return whether `column` is a mix of the features and of any reward that changes no choice."""
    (matrix, idle), products = design, design.products()
    sizes = np.sqrt(products.diagonal()) + 1e-150
    inverse, left = np.linalg.pinv(products / sizes / sizes[:, None], 1e-14, hermitian=True), column
    idle = np.zeros(len(column)) if idle is None else idle
    for _ in range(2):  # The second solve takes up the first one's rounding.
        mix = inverse @ (np.append(left @ matrix, left @ idle) / sizes) / sizes
        left = left - matrix @ mix[:-1] - mix[-1] * idle
    return bool(np.abs(left).max() < 1e-8)
