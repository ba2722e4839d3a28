"""Copies of an environment that are stepped side by side, however the environment was given."""

import copy
import json
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import TimeLimit
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.cluster.parts import RayAddress, machines, place_parts
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints
from ulterior.learn.sharing import Sharing, Usage
from ulterior.model.policies.encoding import as_batch
from ulterior.model.policies.masks import MaskLayout, Masks

T = TypeVar("T")

STEP_LIMIT = 10_000
"""Where episodes are cut if the environment declares no time limit."""

_COPIES = 32
_NO_LIMIT = -1  # To `gymnasium.make`, for which None means the registry's.
_REFUSALS = (gym.error.Error, AssertionError, ImportError, LookupError, TypeError, ValueError)

RECORDERS = ("DataCollector", "HumanRendering", "RecordVideo", "RenderCollection")
"""Wrappers that only show or store the steps that pass through them."""


def layers(env: Any) -> list[Any]:
    """Return the wrappers from the outermost in, and last the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | VectorWrapper) else [env]


def time_limit(env: Any) -> int | None:
    """Return the most steps that an episode can have, if the environment states it.

    `spec.max_episode_steps` is the last resort. It knows only the outermost `TimeLimit`, and none
    on an unregistered environment, and a vector environment's is the registry's.
    """
    inner = env.unwrapped
    if isinstance(inner, VectorEnv) and (each := _limits_of_copies(inner)):
        return None if None in each else max(filter(None, each))
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    limits += [vars(layer).get("max_episode_steps") for layer in layers(env)]
    stated = [limit for limit in limits if isinstance(limit, Integral) and limit > 0]
    if stated or not env.spec:
        return min(map(int, stated), default=None)
    limit = env.spec.kwargs.get("max_episode_steps", env.spec.max_episode_steps)
    return limit if limit and limit > 0 else None


def _limits_of_copies(envs: Any) -> list[int | None]:
    if isinstance(envs, gym.vector.SyncVectorEnv):
        return [time_limit(env) for env in envs.envs]
    if isinstance(envs, gym.vector.AsyncVectorEnv):
        # Its copies live in other processes. Gymnasium too makes one more here, to read its spaces.
        return [_limit_of_new(make) for make in dict.fromkeys(envs.env_fns)]
    return []


def _limit_of_new(make: Callable[[], Any]) -> int | None:
    with make() as env:
        return time_limit(env)


class Outcome(NamedTuple):
    """What followed one action in each running copy."""

    observations: NDArray[Any]
    rewards: Floats
    terminated: Sequence[bool]
    truncated: Sequence[bool]


@dataclass(frozen=True)
class Recipe(Saveable):
    """An environment's id with arguments for `gymnasium.make`. Calling it makes the environment.

    Attributes:
        wrappers: Each wrapper's "module:Class" and arguments, from the innermost out.

    Example:
        >>> Recipe("FrozenLake-v1", {"map_name": "8x8", "max_episode_steps": 200})().spec.id
        'FrozenLake-v1'
    """

    id: str
    options: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[str, dict[str, Any] | None], ...] = ()

    @classmethod
    def from_spec(cls, spec: EnvSpec) -> Self:
        """Return the recipe for the environment that had this `spec`, but for its rendering."""
        options = {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
        options["max_episode_steps"] = spec.max_episode_steps or _NO_LIMIT
        kept = (wrapper for wrapper in spec.additional_wrappers if wrapper.name not in RECORDERS)
        return cls(_bare(spec.id), options, tuple((w.entry_point, w.kwargs) for w in kept))

    def for_id(self, id: str) -> Self:
        """Return the recipe for `id`, with these arguments if it names the same environment."""
        return replace(self, id=id) if _bare(id) == _bare(self.id) else type(self)(id)

    def __call__(self) -> gym.Env[Any, Any]:
        try:
            env = gym.make(self.id, **{"disable_env_checker": True, **self.options})
            n_own = len(env.spec.additional_wrappers) if self.wrappers and env.spec else 0
            for entry_point, arguments in self.wrappers[n_own:]:
                env = _wrapped(env, entry_point, arguments)
            return env
        except _REFUSALS as error:
            cause = str(error).partition(" was raised from")[0].rstrip(".")
            raise InputError(f"Cannot make the environment {self.id!r}: {cause}.") from error

    def facts(self) -> dict[str, str]:
        """Return its options, for a summary, if it has any."""
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        return {"Options": textwrap.shorten(options, 70)} if options else {}

    def require_same(self, other: Self) -> None:
        """Raise if work that began in this environment is about to go on in another."""
        if _bare(self.id) != _bare(other.id):
            raise InputError(f"The saved work is for {self.id}, not {other.id}.")
        if (ours := self._arguments()) != (theirs := other._arguments()):
            raise InputError(
                f"The saved work is for {self.id} with {ours}, not {theirs}. Leave the "
                "environment out, or give a Recipe with the same options."
            )

    def _arguments(self) -> str:
        given = {**self.options, "wrappers": self.wrappers} if self.wrappers else self.options
        return json.dumps(given, sort_keys=True, default=_plain)

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "id": _bare(fields["id"])})


def _bare(id: str) -> str:
    """Gymnasium imports whatever module stands before a colon, and a file must run no code."""
    return id.rpartition(":")[2]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


def _wrapped(env: gym.Env[Any, Any], entry_point: str, arguments: dict[str, Any] | None) -> Any:
    module, _, name = entry_point.partition(":")
    known = module.startswith("gymnasium.wrappers.") and name in gym.wrappers.__all__
    if not known or name in RECORDERS or arguments is None:
        raise ValueError(
            f"it had the wrapper {entry_point}, which a file cannot make again. In Python, wrap "
            "the environment yourself and give that"
        )
    return getattr(gym.wrappers, name)(env, **arguments)


class Simulator:
    """Runs up to `width` episodes at once, and keeps its copies of the environment for reuse.

    An id or a function gives as many copies as are needed. One environment is used as it is, since
    it may not survive being copied.

    Attributes:
        recipe: How to make it again, if it was given by its id.
        usage: What it has run in this process.
        mask_layout: How to read its action masks; None unless its actions are discrete.
    """

    def __init__(self, env: "Environment | None", ray: RayAddress = None) -> None:
        env = Recipe(env) if isinstance(env, str) else env
        self.recipe = env if isinstance(env, Recipe) else None
        self._make = env if callable(env) else None
        first = self._make() if self._make else env
        if not isinstance(first, gym.Env | VectorEnv):
            raise InputError(
                f"The environment is a {type(first).__name__}. Give a Gymnasium id such as "
                "'CartPole-v1', an environment, or a function that makes one."
            )
        self._copies: list[Any] = [first]
        self._vector = _Vector(first) if isinstance(first, VectorEnv) else None
        if isinstance(first, VectorEnv):
            self.width = first.num_envs
            self.observation_space: Any = first.single_observation_space
            self.action_space: Any = first.single_action_space
        else:
            self.width = _COPIES if self._make else 1
            self.observation_space, self.action_space = first.observation_space, first.action_space
        self.mask_layout = MaskLayout.for_space(self.action_space)
        self._mask_methods: list[Any] = [_mask_method(first)]
        self._infos: tuple[list[int], Sequence[Any]] = [], []  # The latest copies, and theirs.
        limit = time_limit(first)
        self.has_limit, self.step_limit = bool(limit), limit or STEP_LIMIT
        self._nested = isinstance(self.observation_space, gym.spaces.Dict | gym.spaces.Tuple)
        self._cleanup, self._workers = ExitStack(), None
        if ray is not None:
            if self._make is None or self._vector:
                raise InputError(
                    "Workers make their own environments. Give an id, or a function that makes "
                    "one plain environment."
                )
            n_workers = sum(machines(ray))
            shares = [(worker, n_workers) for worker in range(n_workers)]
            self._workers = self._cleanup.enter_context(
                place_parts(_Worker, self._make, shares, ray)
            )
        self.usage = Usage()
        self._sharing: Sharing | None = None
        is_watched = first.render_mode or any(type(x).__name__ in RECORDERS for x in layers(first))
        if self.recipe and not is_watched and (spec := first.unwrapped.spec):
            self._sharing = Sharing(_Remake(self.recipe, spec.id))
            self._cleanup.callback(self._sharing.close)

    def shared_out(self, play: Callable[..., T], seeds: Ints, portable: bool) -> Iterator[T]:
        """Yield `play(simulator, seeds)` for parts of the seeds, each of at most `width`, in order.

        Args:
            portable: Whether `play` has no side effects, and gives each episode the same result
                beside any others. If the environment was given by its id, this machine's other
                cores then take some parts, where that saves time.
        """
        if self._workers:
            return chain.from_iterable(self._workers.each(_Worker.play, play, seeds))
        if self._sharing and portable:
            return self._sharing.run(self, play, seeds)
        return (play(self, seeds[at : at + self.width]) for at in range(0, len(seeds), self.width))

    def reset(self, seeds: list[int]) -> NDArray[Any]:
        """Start an episode for each seed, and return the first observations."""
        self.usage.episodes += len(seeds)
        if self._sharing and self.recipe and _has_box2d_world(self._copies[0]):
            self._renew(len(seeds), self.recipe)
        if self._vector:
            return self._stacked(self._vector.reset(seeds))
        while len(self._copies) < len(seeds) and self._make:
            if (made := self._make()).unwrapped is self._copies[0].unwrapped:
                raise InputError("The function must make a new environment each time it is called.")
            self._copies.append(made)
            self._mask_methods.append(_mask_method(made))
        starts = [self._copies[at].reset(seed=seed) for at, seed in enumerate(seeds)]
        self._infos = list(range(len(seeds))), [start[1] for start in starts]
        return self._stacked([start[0] for start in starts])

    def _renew(self, count: int, recipe: Recipe) -> None:
        for at, used in enumerate(self._copies[:count]):
            used.close()
            self._copies[at] = recipe()
            self._mask_methods[at] = _mask_method(self._copies[at])

    def masks(self, running: list[int]) -> Masks | None:
        """Return what the episodes `running` may do next, or None if none of them says.

        A mask comes from a method `action_masks()`, or else from `info["action_mask"]`.
        """
        if self.mask_layout is None:
            return None
        if self._vector:
            given = self._vector.masks(running)
        elif self._mask_methods[0]:
            given = [self._mask_methods[at]() for at in running]
        elif any(self._infos[1]):
            infos = dict(zip(*self._infos, strict=True))
            given = [(infos[at] or {}).get("action_mask") for at in running]
        else:
            return None
        return None if all(mask is None for mask in given) else self.mask_layout.read(given)

    def step(self, running: list[int], actions: NDArray[Any]) -> Outcome:
        """Take an action in each of the episodes `running`."""
        each = actions.tolist() if actions.ndim == 1 else actions
        if self._vector:
            observations, rewards, terminated, truncated = self._vector.step(running, each)
        else:
            usage, copies, began = self.usage, self._copies, time.perf_counter()
            rows = [copies[at].step(each[row]) for row, at in enumerate(running)]
            usage.seconds += time.perf_counter() - began
            usage.steps += len(rows)
            observations, rewards, terminated, truncated, infos = zip(*rows, strict=True)
            self._infos = running, infos
        rewards = np.array(rewards, np.float64).reshape(len(running))
        return Outcome(self._stacked(observations), rewards, terminated, truncated)

    def _stacked(self, observations: Any) -> NDArray[Any]:
        # Always a copy: many environments write each observation over the last.
        return as_batch(copy.deepcopy(observations)) if self._nested else np.array(observations)

    def close(self) -> None:
        """Close the environments that were made here."""
        for made in self._copies if self._make else []:
            made.close()
        self._cleanup.close()


def _has_box2d_world(env: Any) -> bool:
    """A world orders its contacts by its past, so BipedalWalker's seed is not all that counts."""
    return type(getattr(env.unwrapped, "world", None)).__name__ == "b2World"


def _mask_method(env: Any) -> Callable[[], Any] | None:
    methods = (getattr(layer, "action_masks", None) for layer in layers(env))
    return next(filter(callable, methods), None)


@dataclass(frozen=True)
class _Remake:
    """Makes a recipe's simulator in a process where its id may never have been registered."""

    recipe: Recipe
    id: str

    def __call__(self) -> Simulator:
        return Simulator(replace(self.recipe, id=self.id))

    def __reduce__(self) -> tuple[Any, ...]:
        spec: Any = copy.copy(gym.spec(self.id))
        if isinstance(spec.entry_point, str):  # It may name the user's script, which stays here.
            spec.entry_point = load_env_creator(spec.entry_point)
        return _registered, (self.recipe, spec)


def _registered(recipe: Recipe, spec: EnvSpec) -> _Remake:
    gym.registry[spec.id] = spec
    return _Remake(recipe, spec.id)


class _Worker:
    def __init__(self, make: Callable[[], Any], share: tuple[int, int]) -> None:
        self._simulator, (self._number, self._n_workers) = Simulator(make), share

    def play(self, play: Callable[..., T], seeds: Ints) -> list[T]:
        own = np.array_split(seeds, self._n_workers)[self._number]
        return list(self._simulator.shared_out(play, own, portable=False))


Environment: TypeAlias = str | gym.Env[Any, Any] | VectorEnv | Callable[[], Any] | Simulator
"""A Gymnasium id, an environment, a vector environment, or a function that makes either."""


def simulating(
    env: Environment | None, ray: RayAddress = None
) -> AbstractContextManager[Simulator]:
    """Open `env` as a `Simulator`, which is closed afterwards unless it already was one."""
    return nullcontext(env) if isinstance(env, Simulator) else closing(Simulator(env, ray))


def _entry(info: Any, key: str, copy: int) -> Any:
    """Return what one copy says, in a vector environment's dict, or in `DictInfoToList`'s list."""
    if not isinstance(info, Mapping):
        return info[copy].get(key)
    return info[key][copy] if key in info and info.get(f"_{key}", {copy: True})[copy] else None


class _Vector:
    """Takes each copy's first episode from a Gymnasium vector environment, whatever its autoreset.

    A copy whose episode has ended goes on being stepped, and what it returns is dropped.
    """

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._actions: list[Any] = []
        self._layout = MaskLayout.for_space(envs.single_action_space)
        self._ask_masks = _mask_method(envs)
        self._methods: list[Any] = [None] * envs.num_envs
        self._stated: list[Any] = [None] * envs.num_envs
        self._restarting: list[int] = []  # These copies ignore their next action.
        if self._layout and not self._ask_masks:
            if isinstance(inner := envs.unwrapped, gym.vector.SyncVectorEnv):
                self._methods = [_mask_method(env) for env in inner.envs]
            elif isinstance(inner, gym.vector.AsyncVectorEnv):
                has_method = all(inner.call("has_wrapper_attr", "action_masks"))
                self._ask_masks = partial(inner.call, "action_masks") if has_method else None

    def masks(self, copies: list[int]) -> list[Any]:
        """Return the mask of each of these copies as it was given, or None."""
        stated = self._ask_masks() if self._ask_masks else self._stated
        return [method() if (method := self._methods[at]) else stated[at] for at in copies]

    def _note_masks(self, info: Any, copies: Iterable[int]) -> None:
        for at in copies:
            self._stated[at] = _entry(info, "action_mask", at)

    def _keep_idle_copies_within_masks(self, running: list[int]) -> None:
        """Their steps are dropped, but an environment may still refuse a forbidden action."""
        idle = sorted({*range(self._envs.num_envs)} - {*running, *self._restarting})
        if self._layout and idle:
            shape = self._envs.single_action_space.shape or ()
            for at, mask in zip(idle, self.masks(idle), strict=True):
                if mask is not None:
                    self._actions[at] = self._layout.any_allowed(mask).reshape(shape)

    def reset(self, seeds: list[int]) -> list[Any]:
        observations, info = self._envs.reset(seed=seeds[0])
        self._actions, self._restarting = [], []
        self._note_masks(info, range(self._envs.num_envs))
        return list(iterate(self._envs.observation_space, observations))[: len(seeds)]

    def step(self, running: list[int], actions: Any) -> list[Any]:
        envs, space = self._envs, self._envs.single_action_space
        self._actions = self._actions or [actions[0]] * envs.num_envs
        for at, action in zip(running, actions, strict=True):
            self._actions[at] = action
        self._keep_idle_copies_within_masks(running)
        empty: Any = create_empty_array(space, envs.num_envs)
        batch = concatenate(space, self._actions, empty)
        observations, rewards, terminated, truncated, info = envs.step(batch)
        following = list(iterate(envs.observation_space, observations))
        ended = np.logical_or(terminated, truncated)
        self._note_masks(info, range(envs.num_envs))
        if self._mode == AutoresetMode.NEXT_STEP:
            self._restarting = np.flatnonzero(ended).tolist()
        elif self._mode == AutoresetMode.SAME_STEP:
            for at in np.flatnonzero(ended).tolist():
                following[at] = _entry(info, "final_obs", at)
        elif self._mode == AutoresetMode.DISABLED and ended.any():
            following = copy.deepcopy(following)
            _, info = envs.reset(options={"reset_mask": ended.copy()})
            self._note_masks(info, np.flatnonzero(ended).tolist())
        kept = [following[at] for at in running]
        return [kept, rewards[running], terminated[running], truncated[running]]
