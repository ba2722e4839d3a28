"""`ulterior clone`: learn a policy from an expert's decisions, by behaviour cloning."""

from pathlib import Path
from typing import Any

import ulterior as ul
from ulterior.cli.environments import Family, Hidden, policy_arguments
from ulterior.cli.options import Json, Out, Renames, Seed, listed, renamed
from ulterior.cli.terminal import check_out, deliver
from ulterior.core.errors import InputError


def clone(
    source: str,
    *,
    observations: tuple[str, ...] = (),
    actions: tuple[str, ...] = (),
    categorical: tuple[str, ...] = (),
    continuous: bool = False,
    columns: Renames = (),
    env: str | None = None,
    policy: Family = None,
    hidden: Hidden = None,
    holdout: float = 0.1,
    seed: Seed = 0,
    json: Json = False,
    out: Out = None,
) -> None:
    """Learn the policy that predicts an expert's actions, by behaviour cloning.

    Args:
        source: A table with a row for each decision; or a Minari data set's id or folder.
        observations: The columns known before each decision: speed,angle. By default state.
        actions: The action's column or columns. By default action.
        categorical: Observation columns whose numbers are codes for categories.
        continuous: Actions are quantities, even if they are all whole numbers.
        env: The Gymnasium id of the environment, whose observations the columns give in order.
        holdout: The share of the decisions on which the held-out loss is measured.
    """
    check_out(out, path := Path(source))
    settings: dict[str, Any] = policy_arguments(policy, hidden)
    if _is_table(path):
        examples = ul.io.read_examples(
            path,
            listed(observations) or ["state"],
            listed(actions) or ["action"],
            categorical=listed(categorical),
            continuous=continuous or None,
            columns=renamed(columns),
        )
    else:
        examples = ul.io.read_minari(source)
        if observations or actions or categorical or continuous or columns:
            raise InputError("A Minari data set has no columns to choose; leave those options out.")
    result = ul.behavior_cloning(examples, holdout=holdout, env=env, seed=seed, **settings)
    deliver(result, json, out)


def _is_table(path: Path) -> bool:
    if path.is_dir():
        return not any((folder / "metadata.json").exists() for folder in (path, path / "data"))
    # Every Minari id ends in a version, such as -v0.
    return path.exists() or not path.name.rpartition("-v")[2].isdecimal()
