"""`ulterior evaluate`: a saved policy's mean return in a Gymnasium environment."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import ulterior as ul
from ulterior.cli.environments import EnvOptions, env_options
from ulterior.cli.options import Json, Level, Out, Ray, Seed
from ulterior.cli.terminal import check_out, deliver
from ulterior.core.errors import InputError


def evaluate(
    file: Path,
    env_id: str | None = None,
    *,
    episodes: int = 100,
    greedy: bool = False,
    level: Level = 0.95,
    options: EnvOptions = (),
    seed: Seed = 0,
    ray: Ray = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Run a saved policy for some episodes, and give its mean return with an interval.

    Args:
        file: Any saved result that has a policy.
        env_id: By default the environment in which the policy was learned, with its arguments.
        episodes: How many to run.
        greedy: Take the most probable action, and do not draw one.
    """
    check_out(out, file)
    saved = ul.load(file)
    if not isinstance(policy := getattr(saved, "policy", saved), ul.Policy):
        raise InputError(f"{file} holds no policy.")
    known: Any = getattr(saved, "recipe", None)
    if not (env_id := env_id or (known.id if known else getattr(saved, "env_id", None))):
        raise InputError(f"{file} does not say where its policy acts. Name the environment.")
    recipe = known.for_id(env_id) if known else ul.learn.Recipe(env_id)
    recipe = replace(recipe, options=recipe.options | env_options(options))
    result = ul.learn.evaluate(
        recipe, policy, episodes, greedy=greedy, level=level, seed=seed, ray=ray
    )
    deliver(result, json, out)
