"""Splits an objective's gradient among decisions, episodes or clusters, for standard errors."""

import numpy as np
from scipy import sparse

from ulterior.core.arrays import renumber
from ulterior.core.errors import InputError, suggestion
from ulterior.core.memory import require_memory
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.estimate.inference import Scores
from ulterior.imitate import contrasts
from ulterior.imitate.contrasts import Contrast, Terms
from ulterior.imitate.decisions import Decisions
from ulterior.imitate.objective import WeightObjective
from ulterior.model.demonstrations import Demonstrations
from ulterior.plan.sweeps import NO_CELLS


def scores_by_decision(objective: WeightObjective) -> Scores:
    """Return the gradient of each distinct decision's log-probability."""
    tallied = objective.rewards.decisions.tallied
    found = objective.rewards.sweeps.differentiate(
        objective.features, NO_CELLS, "cells", tallied.keys
    )
    return Scores(found.q_slopes - found.value_slopes, "decision", tallied.weights)


def scores_by_cluster(
    objective: WeightObjective, shown: Demonstrations, cluster: str | None
) -> Scores:
    """Return the gradient of each episode, or of each label of the group `cluster`."""
    decisions, contrast = objective.rewards.decisions, objective.rewards.contrast
    if objective.rewards.estimator == "likelihood":
        contrast = contrasts.likelihood(decisions)
    name, codes = clusters_of(shown, cluster)
    units = decisions.column(codes)
    totals = np.bincount(units, decisions.weights)
    rows, used = _gradients(objective, contrast, units, len(totals)), totals > 0
    if shown.weight_kind == "frequency" and codes is shown.episode_of:
        copies = totals / np.maximum(np.bincount(units), 1)
        if np.allclose(copies[units], decisions.weights):  # Each is several separate episodes.
            return Scores(rows[used] / copies[used, None], name, copies[used])
    return Scores(rows[used], name)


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


def _gradients(objective: WeightObjective, contrast: Contrast, units: Ints, n_units: int) -> Floats:
    features, decisions = objective.features, contrast.decisions
    require_memory(24.0 * n_units * len(features), "The robust errors", "Use fewer clusters.")

    def by_unit(terms: Terms, columns: Ints, n_columns: int) -> Sparse:
        places = units[terms.owners], columns
        return sparse.coo_array((terms.weights, places), shape=(n_units, n_columns))

    rewards, q, values = contrast.rewards, contrast.q, contrast.values
    starts, start_keys = _start_states(decisions, contrast)
    asked = [q.keys, start_keys] if values is q else [q.keys, start_keys, values.keys]
    n_keys = (decisions.mdp.horizon or 1) * len(decisions.mdp.pairs)
    probes, index = renumber(np.concatenate(asked), n_keys)
    of_q, of_starts, of_values = np.split(index, np.cumsum([len(q.keys), len(start_keys)]))
    found = objective.rewards.sweeps.differentiate(features, NO_CELLS, "cells", probes)
    owned = rewards.keys if features.by_pair else features.pairs.states[rewards.keys]
    rows = by_unit(rewards, owned, features.matrix.shape[0]) @ features.dense()
    if values is q:
        rows += by_unit(q, of_q, len(probes)) @ (found.q_slopes - found.value_slopes)
    else:
        rows += by_unit(q, of_q, len(probes)) @ found.q_slopes
        rows -= by_unit(values, of_values, len(probes)) @ found.value_slopes
    if contrast.start_shares is not None:
        shares = np.bincount(units, contrast.start_shares, n_units)
        rows -= np.outer(shares, starts @ found.value_slopes[of_starts])
    return np.asarray(rows)


def _start_states(decisions: Decisions, contrast: Contrast) -> tuple[Floats, Ints]:
    """Return the chance of each possible start, and a pair of it."""
    if contrast.start_shares is None:
        return np.zeros(0), np.zeros(0, np.int64)
    start = contrasts.opening_distribution(decisions)
    return start[start > 0], decisions.mdp.pairs.offsets[:-1][start > 0]
