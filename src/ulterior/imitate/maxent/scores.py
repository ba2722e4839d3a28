"""Splits an objective's gradient among decisions, episodes or clusters, for standard errors.

Each `scores_by` function tells the objective which slopes it will need. The sweep that finds the
Hessian collects them on its way, and the function that is returned then turns them into scores.
Where transitions are fitted too, it is the log-likelihood itself that is split, into terms.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.arrays import renumber, sums_by
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.text import suggestion
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.estimate.inference import Scores
from ulterior.imitate.maxent import contrasts
from ulterior.imitate.maxent.contrasts import Contrast, Terms
from ulterior.imitate.maxent.counted_moves import CountedMoves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import WeightObjective
from ulterior.model.demonstrations import Demonstrations

Scorer: TypeAlias = Callable[[Floats], Scores]


def scores_by_decision(objective: WeightObjective) -> Scorer:
    """Split the log-likelihood's gradient among the distinct decisions."""
    tallied = objective.rewards.decisions.tallied
    objective.probes = tallied.keys
    return lambda _: Scores(np.subtract(*objective.slopes), "decision", tallied.weights)


def scores_by_cluster(
    objective: WeightObjective, shown: Demonstrations, cluster: str | None
) -> Scorer:
    """Split the gradient among the episodes, or the labels of the group `cluster`."""
    decisions, contrast = objective.rewards.decisions, objective.rewards.contrast
    if objective.rewards.estimator == "likelihood":
        contrast = contrasts.likelihood(decisions)
    units, n_units, as_scores = _units(decisions, shown, cluster)
    gradients = _gradients(objective, contrast, units, n_units)
    return lambda _: as_scores(gradients())


def terms_by_step(objective: WeightObjective, moves: CountedMoves) -> Scorer:
    """Split the log-likelihood of choices and counted moves among the distinct ones."""
    tallied, count = objective.rewards.decisions.tallied, len(objective.features)
    places = tallied.split(tallied.keys)

    def terms(at: Floats) -> Scores:
        logs = objective.log_probabilities(at, *places)
        assert logs is not None
        return moves.joined(Scores(logs, "step", tallied.weights), moves.logs(at[count:]))

    return terms


def terms_by_cluster(
    objective: WeightObjective, moves: CountedMoves, shown: Demonstrations, cluster: str | None
) -> Scorer:
    """Split it among the episodes, or the labels of the group `cluster`."""
    decisions, count = objective.rewards.decisions, len(objective.features)
    units, _, as_scores = _units(decisions, shown, cluster)
    outcomes, places = moves.seen_in(decisions), decisions.split(decisions.keys)

    def total(logs: Floats) -> Scores:
        return as_scores(sums_by(units, decisions.weights * logs))

    def terms(at: Floats) -> Scores:
        logs = objective.log_probabilities(at, *places)
        assert logs is not None
        return moves.joined(total(logs), moves.logs(at[count:]), outcomes, total)

    return terms


def _units(
    decisions: Decisions, shown: Demonstrations, cluster: str | None
) -> tuple[Ints, int, Scorer]:
    """Return each decision's unit, how many there are, and what makes scores of their totals."""
    name, codes = clusters_of(shown, cluster)
    units = decisions.column(codes)
    totals = np.bincount(units, decisions.weights)
    used, copies = totals > 0, totals / np.maximum(np.bincount(units), 1)
    separate = shown.weight_kind == "frequency" and codes is shown.episode_of
    if separate and np.allclose(copies[units], decisions.weights):  # Each is several episodes.
        return (
            units,
            len(totals),
            lambda rows: Scores((rows[used].T / copies[used]).T, name, copies[used]),
        )
    return units, len(totals), lambda rows: Scores(rows[used], name)


def clusters_of(shown: Demonstrations, cluster: str | None) -> tuple[str, Ints]:
    """Return what the independent units are called, and the unit of each row."""
    name = cluster or "episode"
    if name in shown.groups:
        return name, shown.groups[name].codes
    if name == "episode":
        return "episode" if shown.ordered else "draw", shown.episode_of
    raise InputError(
        f"The demonstrations have no group {name!r} to cluster by."
        f"{suggestion(name, list(shown.groups))} Name it in groups= when you make or read them."
    )


def _gradients(
    objective: WeightObjective, contrast: Contrast, units: Ints, n_units: int
) -> Callable[[], Floats]:
    features, mdp = objective.features, contrast.decisions.mdp
    rewards, q, values = contrast.rewards, contrast.q, contrast.values
    start = np.zeros(mdp.n_states)
    if contrast.start_shares is not None:
        start = contrasts.opening_distribution(contrast.decisions)
    start_keys = mdp.pairs.offsets[:-1][start > 0]
    asked = [q.keys, start_keys] if values is q else [q.keys, start_keys, values.keys]
    probes, index = renumber(np.concatenate(asked), (mdp.horizon or 1) * len(mdp.pairs))
    of_q, of_starts, of_values = np.split(index, np.cumsum([len(q.keys), len(start_keys)]))
    objective.probes = probes

    def by_unit(terms: Terms, columns: Ints, n_columns: int = len(probes)) -> Sparse:
        places = units[terms.owners], columns
        return sparse.coo_array((terms.weights, places), shape=(n_units, n_columns))

    def gradients() -> Floats:
        require_memory(24.0 * n_units * len(features), "The robust errors", "Use fewer clusters.")
        q_slopes, value_slopes = objective.slopes
        owned = rewards.keys if features.by_pair else mdp.pairs.states[rewards.keys]
        rows = by_unit(rewards, owned, features.matrix.shape[0]) @ features.dense()
        if values is q:
            rows += by_unit(q, of_q) @ (q_slopes - value_slopes)
        else:
            rows += by_unit(q, of_q) @ q_slopes - by_unit(values, of_values) @ value_slopes
        if contrast.start_shares is not None:
            shares = np.bincount(units, contrast.start_shares, n_units)
            rows -= np.outer(shares, start[start > 0] @ value_slopes[of_starts])
        return np.asarray(rows)

    return gradients
