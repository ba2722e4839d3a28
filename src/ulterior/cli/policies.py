"""`ulterior irl`, `train`, `clone` and `evaluate`: the commands that act in an environment."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli.options import (
    Json,
    Level,
    Ray,
    Renames,
    Seed,
    assignments,
    expressions,
    listed,
    renamed,
)
from ulterior.cli.terminal import check_out, deliver, delivering, print_error
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError

if TYPE_CHECKING:
    from ulterior.learn import Training


Family: TypeAlias = Annotated[
    Literal["tabular", "linear", "neural"] | None,
    Parameter(help="By default tabular if observations are discrete, and otherwise neural."),
]
Hidden: TypeAlias = Annotated[
    str | None, Parameter(help="The sizes of a network's hidden layers. By default 32,32.")
]
EnvOptions: TypeAlias = Annotated[
    tuple[str, ...],
    Parameter(
        name="--option", help="An argument of the environment: map_name=8x8. May be repeated."
    ),
]


def irl(
    demonstrations: Path | None = None,
    *,
    env: str | None = None,
    features: tuple[str, ...] = (),
    observations: tuple[str, ...] = (),
    actions: tuple[str, ...] = (),
    columns: Renames = (),
    first: int | None = None,
    episodes: Literal["ended", "cut"] | None = None,
    constant: Annotated[bool | None, Parameter(negative="--no-constant")] = None,
    discount: float | None = None,
    policy: Family = None,
    hidden: Hidden = None,
    steps: int | None = None,
    test: Annotated[bool, Parameter(negative="--no-test")] = True,
    options: EnvOptions = (),
    resume: Path | None = None,
    seed: int | None = None,
    ray: Ray = None,
    json: Json = False,
    out: Path | None = None,
) -> None:
    """Find the reward behind an expert's episodes, given only a simulator.

    Args:
        demonstrations: A table with a row for each step, a Minari data set, or imitation's .npz.
        env: The Gymnasium id. A Minari data set knows its own.
        features: Expressions: "x0,tilt=abs(next_x2),action**2". By default, each number of the next
            observation and its square. With the word neural, a network adds features of its own.
        observations: A table's columns, in the environment's order. By default all that are left.
        actions: The action's columns. By default those that begin with action, if any.
        first: Use only so many episodes.
        episodes: Why some demonstrations stop before the time limit.
        constant: Whether the reward has a constant, which sets what an ending is worth.
        discount: By default 0.99.
        steps: Take just this many. By default it stops by itself.
        test: Then train a fresh policy on the reward, and a clone, which takes as long again.
        resume: Go on exactly where this file stopped, and keep it up to date unless --out is given.
        seed: Fixes the random draws. By default 0.
        out: Keep the result here: every few seconds, at the end, and on Ctrl-C.
    """
    check_out(out := out or resume, demonstrations)
    chosen = {"features": _named_features(features) or None, "episodes": episodes}
    given = chosen | {"constant": constant, "discount": discount, "seed": seed}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    settings |= _policy_arguments(policy, hidden)
    limits: dict[str, Any] = {"steps": steps, "checkpoint": out, "ray": ray}
    with _resumable("irl", out, is_new=resume is None):
        if resume is not None:
            if not isinstance(saved := ul.load(resume), ul.imitate.SampledFit):
                raise InputError(f"{resume} was not written by `ulterior irl`.")
            if settings or demonstrations or observations or actions or columns or first:
                raise InputError("--resume goes on exactly, so give it no data and no settings.")
            recipe = _same_environment(saved, env, _env_options(options))
            lacks_only_test = saved.shortfall is not None and test and not (saved.trial or steps)
            fit = saved if lacks_only_test else saved.resume(recipe, **limits)
        elif demonstrations is None:
            raise InputError("Give the demonstrations, or --resume FILE.")
        else:
            named = listed(observations), listed(actions)
            shown = ul.io.read_trajectories(demonstrations, *named, columns=renamed(columns))
            if not (env := env or (shown.recipe.id if shown.recipe else None)):
                raise InputError("Name the simulator: --env Pendulum-v1, say.")
            recipe = _recipe_for(env, shown.recipe, options)
            shown = shown if first is None else shown.select(check_count("--first", first))
            fit = ul.imitate.sampled_irl(recipe, shown, **{"seed": 0, **settings}, **limits)
    try:
        fit = fit.tested(recipe, ray=ray) if test else fit
    except KeyboardInterrupt:
        if out is not None and out.exists():
            print_error(f"The fit is saved. To test it: ulterior irl --resume {out}")
        raise
    deliver(fit, json, out)


def _named_features(given: Sequence[str]) -> dict[str, str] | list[str] | str:
    """Return the expressions of --features; by name, if any is written as name=expression."""
    if "neural" in (texts := expressions(given)):
        if len(texts) > 1:
            raise InputError("Give --features neural, or expressions, not both.")
        return "neural"
    if not any(found := [re.fullmatch(r"(\w+) *=(?!=)(.*)", text) for text in texts]):
        return texts
    pairs = [
        (match[1], match[2].strip()) if match else (text, text)
        for text, match in zip(texts, found, strict=True)
    ]
    if len(dict(pairs)) < len(pairs):
        raise InputError("Two of --features have the same name. Rename one.")
    return dict(pairs)


@contextmanager
def _resumable(command: str, out: Path | None, is_new: bool) -> Iterator[None]:
    """Keep new work from overwriting interrupted work, and say how to go on after Ctrl-C."""
    if is_new and _is_unfinished(out):
        raise InputError(
            f"{out} holds an interrupted training. Go on with --resume {out}, or delete it."
        )
    try:
        yield
    except KeyboardInterrupt:
        if _is_unfinished(out):
            print_error(f"To go on from here: ulterior {command} --resume {out}")
        raise


def _recipe_for(env: str, known: Any, options: Sequence[str]) -> Any:
    """Return the recipe for an id, with any arguments that are known of it, and then the user's."""
    recipe = known.for_id(env) if known else ul.learn.Recipe(env)
    return replace(recipe, options=recipe.options | _env_options(options))


def train(
    env: str | None = None,
    *,
    algorithm: Literal["reinforce", "actor-critic", "npg"] | None = None,
    policy: Family = None,
    hidden: Hidden = None,
    steps: int | None = None,
    target_return: float | None = None,
    reward: Path | None = None,
    discount: float | None = None,
    kl_radius: float | None = None,
    learning_rate: float | None = None,
    batch_steps: int | None = None,
    batch_episodes: int | None = None,
    entropy: float | None = None,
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
        env: Such as CartPole-v1. By default that of --reward, which --option can change.
        algorithm: By default npg, the natural policy gradient.
        steps: How many to learn from. By default 100,000, or 1,000,000 with a target.
        target_return: Stop once fresh episodes confirm this mean return.
        reward: A file from `ulterior irl`, whose reward replaces the environment's.
        discount: By default 0.99, or that of --reward.
        kl_radius: For npg, how far one step may move the policy. By default 0.05.
        learning_rate: For the other algorithms.
        batch_steps: About how many steps each update learns from.
        batch_episodes: The fewest episodes in a batch, and so the most cores. By default 2.
        entropy: The weight of the policy's entropy. By default 0, or 1 with --reward.
        whole_return: For reinforce, weight each action by its episode's whole return.
        start_from: A saved result, such as a clone, whose policy is the starting point.
        resume: Go on exactly where this file stopped, and keep it up to date unless --out is given.
        seed: Fixes the random draws. By default 0.
        out: Keep the result here: every few seconds, at the end, and on Ctrl-C.
    """
    check_out(out := out or resume, start_from, reward)
    chosen = {"algorithm": algorithm, "discount": discount, "kl_radius": kl_radius, "seed": seed}
    chosen |= {"learning_rate": learning_rate, "batch_steps": batch_steps}
    chosen |= {"batch_episodes": batch_episodes, "entropy": entropy}
    settings: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    settings |= {"reward_to_go": False} if whole_return else {}
    settings |= _policy_arguments(policy, hidden)
    arguments = _env_options(options)
    limits: dict[str, Any] = {"steps": steps, "target_return": target_return, "checkpoint": out}
    limits["ray"] = ray
    with _resumable("train", out, is_new=resume is None):
        if resume is not None:
            if reward is not None:
                raise InputError("--resume goes on with the same reward, so leave out --reward.")
            saved = _earlier(resume, settings)
            result = saved.resume(_same_environment(saved, env, arguments), **limits)
        else:
            settings["reward"], known = _reward_in(reward)
            if not (env := env or (known.id if known else None)):
                raise InputError("Name an environment, such as CartPole-v1, or give --resume FILE.")
            settings |= _start(start_from, settings) if start_from else {}
            recipe = _recipe_for(env, known, options)
            result = ul.learn.train(recipe, **{"seed": 0, **settings}, **limits)
    deliver(result, json, None)


def _earlier(path: Path, settings: dict[str, Any]) -> "Training":
    """Return the training in `path`, unless the options ask for another than it began as."""
    if not isinstance(saved := ul.load(path), ul.learn.Training):
        raise InputError(f"{path} holds no training. To begin with its policy, use --start-from.")
    began = vars(saved.settings) | {"seed": saved.seed, "policy": saved.policy.family}
    began["hidden"] = list(saved.policy.hidden)
    for name, value in settings.items():
        if began[name] != value:
            raise InputError(
                f"{path} began with {name} {began[name]}, not {value}, and --resume goes on "
                "exactly. To change settings, use --start-from."
            )
    return saved


def _same_environment(saved: Any, env: str | None, arguments: dict[str, Any]) -> Any:
    """Return the environment to resume in. Its id is needed again if it names a module."""
    if saved.recipe:
        if saved.recipe.options | arguments != saved.recipe.options:
            raise InputError("--resume goes on in the same environment, so leave out --option.")
        arguments = saved.recipe.options
    return ul.learn.Recipe(env, arguments) if env else None


def _start(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    if "policy" in settings:
        raise InputError("--start-from gives the policy, so leave out --policy and --hidden.")
    if not hasattr(policy := getattr(ul.load(path), "policy", None), "parameters"):
        raise InputError(f"{path} holds no policy with parameters to train, as a clone has.")
    return {"policy": policy}


def _reward_in(path: Path | None) -> tuple[Any, Any]:
    """Return a file's reward, and the recipe of the environment in which it was used."""
    if path is None:
        return None, None
    saved = ul.load(path)
    if not isinstance(reward := getattr(saved, "reward", saved), ul.imitate.LearnedReward):
        raise InputError(f"{path} holds no reward for a simulator. `ulterior irl` finds one.")
    return reward, getattr(saved, "recipe", None)


def _is_unfinished(path: Path | None) -> bool:
    with suppress(InputError):
        if path and hasattr(saved := ul.load(path), "finished"):
            return not saved.finished
    return False


@delivering
def clone(
    source: Path,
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
) -> Any:
    """Learn the policy that predicts an expert's actions, by behaviour cloning.

    Args:
        source: A table with a row for each decision; a Minari data set; or imitation's .npz.
        observations: The columns known before each decision: speed,angle. By default state.
        actions: The action's column or columns. By default action.
        categorical: Observation columns whose numbers are codes for categories.
        continuous: Actions are quantities, even if they are all whole numbers.
        env: The Gymnasium id of the environment, whose observations the columns give in order.
        holdout: The share of the decisions on which the held-out loss is measured.
    """
    from ulterior.io.examples import is_minari
    from ulterior.io.trajectories import is_table

    settings = _policy_arguments(policy, hidden)
    examples: Any
    if is_table(source):
        examples = ul.io.read_examples(
            source,
            listed(observations) or ["state"],
            listed(actions) or ["action"],
            categorical=listed(categorical),
            continuous=continuous or None,
            columns=renamed(columns),
        )
    else:
        read = ul.io.read_minari if is_minari(source) else ul.io.read_trajectories
        examples = read(source.as_posix())
        if observations or actions or categorical or continuous or columns:
            raise InputError("Only a table has columns to choose; leave those options out.")
    return ul.behavior_cloning(examples, holdout=holdout, env=env, seed=seed, **settings)


@delivering
def evaluate(
    file: Path,
    env: str | None = None,
    *,
    episodes: int = 100,
    greedy: bool = False,
    reward: Path | None = None,
    level: Level = 0.95,
    options: EnvOptions = (),
    seed: Seed = 0,
    ray: Ray = None,
) -> Any:
    """Run a saved policy for some episodes, and give its mean return with an interval.

    Args:
        file: Any saved result that has a policy.
        env: By default the environment in which the policy was learned, with its arguments.
        episodes: How many to run.
        greedy: Take the most probable action, and do not draw one.
        reward: A file from `ulterior irl`, whose reward replaces the environment's.
    """
    saved = ul.load(file)
    if not isinstance(policy := getattr(saved, "policy", saved), ul.Policy):
        raise InputError(f"{file} holds no policy.")
    known: Any = getattr(saved, "recipe", None)
    if not (env := env or (known.id if known else getattr(saved, "env_id", None))):
        raise InputError(f"{file} does not say where its policy acts. Name the environment.")
    recipe, learned = _recipe_for(env, known, options), _reward_in(reward)[0]
    return ul.learn.evaluate(
        recipe, policy, episodes, greedy=greedy, reward=learned, level=level, seed=seed, ray=ray
    )


def _policy_arguments(family: str | None, hidden: str | None) -> dict[str, Any]:
    """Return `policy=` and `hidden=`, as far as they were given."""
    if hidden is None:
        return {"policy": family} if family else {}
    if family not in (None, "neural"):
        raise InputError(f"A {family} policy has no hidden layers. Leave out --hidden.")
    try:
        return {"policy": "neural", "hidden": [int(size) for size in hidden.split(",")]}
    except ValueError as error:
        raise InputError(f"--hidden {hidden}: give whole numbers, such as 64,64.") from error


def _env_options(texts: Sequence[str]) -> dict[str, Any]:
    """Return the arguments for `gymnasium.make`. A value is read as JSON if it can be."""
    return {name: _value(text) for name, text in assignments("--option", texts).items()}


def _value(text: str) -> Any:
    try:  # Python's spellings too: as text, "False" would count as true.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
