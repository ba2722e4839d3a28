"""`ulterior solve`: the optimal values and policy of a table of transitions."""

import warnings
from pathlib import Path

import ulterior as ul
from ulterior.cli.options import (
    Discount,
    FinalValues,
    Horizon,
    Json,
    Out,
    Renames,
    Terminal,
    renamed,
)
from ulterior.cli.outputs import check_outputs
from ulterior.cli.terminal import deliver
from ulterior.core.errors import InputError, UlteriorWarning


def solve(
    transitions: Path,
    *,
    discount: Discount = None,
    horizon: Horizon = None,
    final_values: FinalValues = None,
    first_step: int | None = None,
    terminal: Terminal = (),
    average: bool = False,
    tol: float = 1e-6,
    columns: Renames = (),
    table: Path | None = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Find the optimal values and policy of a known model, with a bound on their error.

    Args:
        transitions: A table with the columns state, action, next_state, probability and reward; and
            step, if they vary with it.
        first_step: The step that means time 0.
        average: Maximise the long-run average reward for each step, with no discount or horizon.
        tol: The largest error allowed in any value.
        table: Write each state's action and value, at time 0, to a CSV or Parquet file.
    """
    check_outputs([transitions, final_values], tables=[table], saved=out)
    if average and (horizon is not None or discount not in (None, 1)):
        raise InputError("--average has no discount and no horizon. Leave them out.")
    mdp = ul.read_mdp(
        transitions,
        discount=1.0 if average else discount,
        horizon=horizon,
        final_values=final_values,
        first_step=first_step,
        terminal=terminal,
        columns=renamed(columns),
    )
    if not (mdp.pair_rewards.any() or mdp.values_at_end.any()):
        warnings.warn(
            "every reward is 0, so every policy is optimal. If the rewards stand under another "
            "name: --column reward=YOURS.",
            UlteriorWarning,
            stacklevel=1,
        )
    found = ul.solve(mdp, tol, average=average)
    if table is not None:
        actions = ["" if action is None else str(action) for action in found.action_labels()]
        written = {"state": mdp.states.values, "action": actions, "value": found.values}
        if found.relative_values is not None:
            written["relative_value"] = found.relative_values
        ul.io.write_table(written, table)
    deliver(found, json, out)
