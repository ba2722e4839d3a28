"""`ulterior train`: learn a policy in a Gymnasium environment by policy gradients."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import ulterior as ul
from ulterior.cli.environments import EnvOptions, Family, Hidden, env_options, policy_arguments
from ulterior.cli.options import Json, Ray
from ulterior.cli.terminal import check_out, deliver, print_error
from ulterior.core.errors import InputError

if TYPE_CHECKING:
    from ulterior.learn import Training


def train(
    env_id: str | None = None,
    *,
    algorithm: Literal["reinforce", "actor-critic", "npg"] | None = None,
    policy: Family = None,
    hidden: Hidden = None,
    steps: int | None = None,
    target_return: float | None = None,
    discount: float | None = None,
    kl_radius: float | None = None,
    learning_rate: float | None = None,
    batch_steps: int | None = None,
    whole_return: bool = False,
    options: EnvOptions = (),
    start_from: Path | None = None,
    resume: Path | None = None,
    seed: int | None = None,
    ray: Ray = None,
    json: Json = False,
    out: Path | None = None,
) -> None:
    """Learn a policy in a Gymnasium environment, by policy gradients.

    Args:
        env_id: Such as CartPole-v1.
        algorithm: By default npg, the natural policy gradient.
        steps: How many to learn from. By default 100,000, or 1,000,000 with a target.
        target_return: Stop once fresh episodes confirm this mean return.
        discount: By default 0.99.
        kl_radius: For npg, how far one step may move the policy. By default 0.05.
        learning_rate: For the other algorithms.
        batch_steps: About how many steps each update learns from.
        whole_return: For reinforce, credit each action with its episode's whole return.
        start_from: A saved result, such as a clone, whose policy is the starting point.
        resume: Go on exactly where this file stopped, and keep it up to date unless --out is given.
        seed: Fixes the random draws. By default 0.
        out: Keep the result here: every few seconds, at the end, and on Ctrl-C.
    """
    check_out(out := out or resume, start_from)
    chosen = {"algorithm": algorithm, "discount": discount, "kl_radius": kl_radius, "seed": seed}
    chosen |= {"learning_rate": learning_rate, "batch_steps": batch_steps}
    settings: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    settings |= {"reward_to_go": False} if whole_return else {}
    settings |= policy_arguments(policy, hidden)
    arguments = env_options(options)
    limits: dict[str, Any] = {"steps": steps, "target_return": target_return, "checkpoint": out}
    limits["ray"] = ray
    try:
        if resume is not None:
            saved = _earlier(resume, settings)
            result = saved.resume(_same_environment(saved, env_id, arguments), **limits)
        elif env_id is None:
            raise InputError("Name an environment, such as CartPole-v1, or give --resume FILE.")
        else:
            _spare_unfinished(out)
            settings |= _start(start_from, settings) if start_from else {}
            recipe = ul.learn.Recipe(env_id, arguments)
            result = ul.learn.train(recipe, **{"seed": 0, **settings}, **limits)
    except KeyboardInterrupt:
        if _is_unfinished(out):
            print_error(f"To go on from here: ulterior train --resume {out}")
        raise
    deliver(result, json, None)


def _earlier(path: Path, settings: dict[str, Any]) -> "Training":
    """Return the training in `path`, unless the options ask for another than it began as."""
    if not isinstance(saved := ul.load(path), ul.learn.Training):
        raise InputError(f"{path} holds no training. To begin with its policy, use --start-from.")
    began = vars(saved.settings) | {"seed": saved.seed, "policy": saved.policy.family}
    began["hidden"] = list(getattr(saved.policy.function, "sizes", ())[1:-1])
    for name, value in settings.items():
        if began[name] != value:
            raise InputError(
                f"{path} began with {name} {began[name]}, not {value}, and --resume goes on "
                "exactly. To change settings, use --start-from."
            )
    return saved


def _same_environment(saved: "Training", env_id: str | None, arguments: dict[str, Any]) -> Any:
    """Return the environment to resume in. Its id is needed again if it names a module."""
    if saved.recipe:
        if saved.recipe.options | arguments != saved.recipe.options:
            raise InputError("--resume goes on in the same environment, so leave out --option.")
        arguments = saved.recipe.options
    return ul.learn.Recipe(env_id, arguments) if env_id else None


def _start(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if "policy" in settings:
        raise InputError("--start-from gives the policy, so leave out --policy and --hidden.")
    if not hasattr(policy := getattr(ul.load(path), "policy", None), "parameters"):
        raise InputError(f"{path} holds no policy with parameters to train, as a clone has.")
    return {"policy": policy}


def _is_unfinished(path: Path | None) -> bool:
    with suppress(InputError):
        if path and isinstance(saved := ul.load(path), ul.learn.Training):
            return not saved.finished
    return False


def _spare_unfinished(out: Path | None) -> None:
    if _is_unfinished(out):
        raise InputError(
            f"{out} holds an interrupted training. Go on with --resume {out}, or delete it."
        )
