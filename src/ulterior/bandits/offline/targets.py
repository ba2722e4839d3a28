"""Every form in which a policy may be given, as probabilities over arms."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.frames import is_frame, is_pandas
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints
from ulterior.model.checking.alignment import by_header, by_label
from ulterior.model.checking.assembly import SUM_TOLERANCE
from ulterior.model.labels import Labels


def probabilities_of(policy: Any, contexts: Floats, arms: Labels) -> Floats:
    """Return π(a|x), of shape (contexts, arms); see `evaluate` for the forms of `policy`."""
    shape = len(contexts), len(arms)
    if isinstance(policy, str) and policy == "uniform":
        return np.broadcast_to(1 / len(arms), shape)
    if isinstance(policy, Mapping):
        table = _aligned(as_floats("policy", list(policy.values())), list(policy), arms)
        return _checked(table, shape)
    if is_pandas(policy) and not is_frame(policy):
        return _checked(
            as_floats("policy", by_label("policy", policy, {"arm": arms}, fill=0)), shape
        )
    require_table(*shape)
    if hasattr(policy, "action_probabilities"):
        table = as_floats("The policy's probabilities", policy.action_probabilities(contexts))
        if hasattr(policy, "arms"):
            table = _aligned(table, list(policy.arms), arms)
    elif hasattr(policy, "act"):  # One draw for each context keeps the estimates unbiased.
        rng = np.random.default_rng([zlib.crc32(contexts.tobytes()), *shape])  # Not the logger's.
        return _of_choices([policy.act(context, seed=rng) for context in contexts], arms)
    elif callable(policy):
        return _of_choices([policy(context) for context in contexts], arms)
    elif isinstance(policy, str) or hasattr(policy, "decide"):
        raise InputError(
            f'policy is {policy!r}. Give "uniform", {{arm: probability}}, probabilities, '
            "a function from context to arm, or a policy from learn_policy."
        )
    else:
        table = as_floats("policy", by_header("policy", policy, "arm", arms))
    return _checked(table, shape)


def certain(choices: Ints, n_arms: int) -> Floats:
    """Return the probabilities of a policy that takes the arm with this index in each context."""
    require_table(len(choices), n_arms)
    return np.asarray(choices[:, None] == np.arange(n_arms), np.float64)


def require_table(n_rows: int, n_arms: int) -> None:
    """Refuse a table of probabilities that would not fit in memory, with its working copies."""
    job = f"A policy's probabilities for {n_rows:,} rows and {n_arms:,} arms"
    require_memory(24.0 * n_rows * n_arms, job, "Use fewer rows.")


def _of_choices(choices: list[Any], arms: Labels) -> Floats:
    indices = arms.find(choices)
    if len(indices) and indices.min() < 0:
        raise _unknown(choices[indices.argmin()], arms)
    return certain(indices, len(arms))


def _aligned(table: Floats, labels: list[Any], arms: Labels) -> Floats:
    """Return `table`, whose last axis runs over `labels`, with that axis running over `arms`."""
    indices = arms.find(labels)
    if np.array_equal(indices, np.arange(len(arms))):
        return table
    aligned = np.zeros((*table.shape[:-1], len(arms)))
    for column, index in enumerate(indices):
        if index >= 0:
            aligned[..., index] += table[..., column]
        elif table[..., column].any():
            raise _unknown(labels[column], arms)
    return aligned


def _unknown(label: Any, arms: Labels) -> InputError:
    return InputError(
        f"The policy takes the arm {label!r}, which is not among the log's arms "
        f"({listing(map(repr, arms))}).{arms.suggest(label)} If the label is right, list it in "
        "arms= (--arms) to get bounds on the policy's value."
    )


def _checked(table: Floats, shape: tuple[int, int]) -> Floats:
    if table.shape not in (shape, shape[1:]):
        raise InputError(
            f"policy has shape {table.shape}; give probabilities of shape {shape} or {shape[1:]}."
        )
    rows = np.atleast_2d(table)
    totals = rows.sum(axis=1, keepdims=True)
    valid = (np.abs(totals[:, 0] - 1) <= SUM_TOLERANCE) & (rows >= 0).all(axis=1)
    if not valid.all():
        raise InputError(
            f"The policy's probabilities in row {valid.argmin()} are "
            f"{listing(rows[valid.argmin()], 10)}; they must be 0 or more and sum to 1."
        )
    return np.broadcast_to(rows if (totals == 1).all() else rows / totals, shape)
