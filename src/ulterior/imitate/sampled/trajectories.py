"""An expert's episodes in a simulator: gathered from any layout, and checked against its spaces."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core import progress
from ulterior.core.arrays import as_floats, grouped, members
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.frames import is_frame
from ulterior.core.text import counted, listing, name_key
from ulterior.core.types import Bools, Ints
from ulterior.imitate.cloning.examples import Examples
from ulterior.learn.episodes import EndToEnd
from ulterior.model.demonstrations import ENDED, Demonstrations
from ulterior.model.policies.encoding import ObservationPart, as_batch

if TYPE_CHECKING:
    from ulterior.learn.simulator import Recipe

_ROUNDING = 1e-4  # An action that was written to a few digits may lie this far past its bound.


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories(EndToEnd):
    """An expert's episodes, laid end to end as `learn.Episodes` are, and without any reward.

    Attributes:
        observations: T rows for an episode of T steps.
        last_observations, lengths: One entry for each episode.
        actions: A row for each observation, or None if they were not recorded.
        terminated: Whether each episode reached an end, and was not merely cut by a time limit.
            None if the source does not reliably say.
        names: The table's column for each number of an observation, if there was a table.
        recipe: How to make their environment, if the source states that.
    """

    observations: NDArray[Any]
    last_observations: NDArray[Any]
    lengths: Ints
    actions: NDArray[Any] | None = None
    terminated: Bools | None = None
    names: tuple[str, ...] = ()
    recipe: "Recipe | None" = None

    @classmethod
    def of(cls, source: Any, observation_space: Any, action_space: Any) -> "Trajectories":
        """Return demonstrations checked against an environment's spaces, in the form that it uses.

        Args:
            source: One episode, or a list or an array of them. An episode is its T + 1
                observations, a tuple (observations, actions), or an episode of imitation or
                Minari. If it has as many observations as actions, its last action is dropped. Or
                `Trajectories`, `Episodes`, `Examples`, `Demonstrations` or a Minari data set.

        Example:
            >>> from gymnasium.spaces import Discrete
            >>> Trajectories.of([([0, 1, 2], [1, 1]), ([2, 1], [0])], Discrete(3), Discrete(2))
            Trajectories(2 episodes, 3 steps)
        """
        given = _gathered(source, observation_space, action_space)
        if given.names and isinstance(observation_space, Mapping):
            given = _in_order_of_keys(given, list(observation_space))

        def at_step(row: int) -> str:
            return f"Episode {given.episodes[row]}, row {given.times[row]}"

        def at_end(episode: int) -> str:
            return f"Episode {episode}, row {given.lengths[episode]}"

        seen = _Check("observation", at_step, given.names)
        actions = given.actions
        if actions is not None:
            actions = _Check("action", at_step).within(action_space, actions)
        return replace(
            given,
            observations=seen.within(observation_space, given.observations),
            last_observations=replace(seen, place=at_end).within(
                observation_space, given.last_observations
            ),
            actions=actions,
        )

    @classmethod
    def from_episodes(cls, episodes: Iterable[tuple[Any, Any]], **rest: Any) -> Self:
        """Return the trajectories of (observations, actions or None), with other attributes."""
        seen: list[NDArray[Any]] = []
        taken: list[NDArray[Any]] = []
        for number, (observations, actions) in enumerate(episodes):
            seen.append(_rows_like(seen, observations, f"Episode {number}'s observations"))
            if (n_steps := len(seen[-1]) - 1) < 1:
                raise InputError(
                    f"Episode {number} has {counted(n_steps + 1, 'observation')}, and a step takes "
                    "two. Give the one that followed, or leave the episode out."
                )
            if actions is not None:
                actions = _rows_like(taken, actions, f"Episode {number}'s actions")
                if len(actions) not in (n_steps, n_steps + 1):
                    raise InputError(
                        f"Episode {number} has {counted(n_steps + 1, 'observation')} and "
                        f"{counted(len(actions), 'action')}. Give an action for each but the last."
                    )
                taken.append(actions[:n_steps])
            if len(taken) not in (0, len(seen)):
                raise InputError(
                    f"Only one of episodes 0 and {number} has actions. Give them for all or none."
                )
        if not seen:
            raise InputError("The demonstrations hold no episodes.")
        return cls(
            np.concatenate([rows[:-1] for rows in seen]),
            np.concatenate([rows[-1:] for rows in seen]),
            np.array([len(rows) - 1 for rows in seen]),
            np.concatenate(taken) if taken else None,
            **rest,
        )

    def select(self, episodes: Any) -> Self:
        """Return the first so many episodes, or those that some indices or a mask pick."""
        if isinstance(episodes, Real):
            episodes = np.arange(min(check_count("episodes", episodes), len(self) + 1))
        try:
            picked = np.arange(len(self))[episodes]
        except IndexError as error:
            raise InputError(f"Choose among the {counted(len(self), 'episode')} held.") from error
        if not len(picked):
            raise InputError("No episode is selected. Pick at least one.")
        rows = members(self.offsets, picked)[1]
        return replace(
            self,
            observations=self.observations[rows],
            last_observations=self.last_observations[picked],
            lengths=self.lengths[picked],
            actions=None if self.actions is None else self.actions[rows],
            terminated=None if self.terminated is None else self.terminated[picked],
        )

    def __repr__(self) -> str:
        sizes = f"{counted(len(self), 'episode')}, {counted(len(self.observations), 'step')}"
        return f"Trajectories({sizes}{', no actions' * (self.actions is None)})"


def _rows_like(earlier: Sequence[NDArray[Any]], values: Any, name: str) -> NDArray[Any]:
    """Return an episode's observations or actions as an array that can follow the earlier ones."""
    try:
        rows = np.atleast_1d(_rows(values))
    except InputError as error:
        raise InputError(f"{name} differ in shape from row to row; give all the same.") from error
    if earlier and len(rows):
        own, first = (each.dtype.names or each.shape[1:] for each in (rows, earlier[0]))
        if own != first:
            raise InputError(f"{name} have rows of {own}, and episode 0's of {first}; give one.")
    return rows


def _rows(values: Any) -> NDArray[Any]:
    """Return an array with a row for each step, in which a dict of arrays gives named fields."""
    if isinstance(values, Mapping):
        return as_batch({key: _rows(part) for key, part in values.items()})
    return as_batch(values)


def _gathered(source: Any, observation_space: Any, action_space: Any) -> Trajectories:
    """Return any source in the layout of `Trajectories`, with its values as they were given."""
    if isinstance(source, Trajectories):
        return source
    if hasattr(source, "last_observations"):
        return from_rollouts(source)
    if isinstance(source, Examples):
        return _from_examples(source)
    if isinstance(source, Demonstrations):
        firsts = (getattr(space, "start", 0) for space in (observation_space, action_space))
        return _from_demonstrations(source, *firsts)
    if hasattr(source, "iterate_episodes"):
        return from_minari(source)
    _refuse_tables(source, observation_space)
    if isinstance(source, Iterable) and not isinstance(source, list | tuple | Mapping):
        source = np.asarray(source) if hasattr(source, "__array__") else list(source)
    if _is_two_lists(source, observation_space):
        if len(source[0]) != len(source[1]):
            raise InputError("Give the observations and the actions of the same episodes.")
        source = list(zip(*source, strict=True))
    episodes = [source] if _is_one_episode(source, observation_space) else source
    if len(episodes) and all(hasattr(episode, "terminations") for episode in episodes):
        return _from_minari_episodes(episodes)
    return Trajectories.from_episodes(_parts(episode, observation_space) for episode in episodes)


def _refuse_tables(source: Any, space: Any) -> None:
    is_columns = isinstance(source, Mapping) and not isinstance(space, Mapping)
    if isinstance(source, str | os.PathLike) or is_frame(source) or is_columns:
        raise InputError(
            f"The demonstrations are a {type(source).__name__}. Read a file, a table or a Minari "
            "id with ulterior.io.read_trajectories, and pass what that returns."
        )
    if hasattr(source, "next_obs"):
        raise InputError("imitation's Transitions are loose steps. Give its list of trajectories.")


def _depth(values: Any) -> int:
    """Return how deep the numbers of some values, or of a space, lie. A lone one is no level."""
    if isinstance(values, Mapping) and values:
        return 1 + _depth(values[min(values, key=str)])
    if isinstance(values, Sequence | np.ndarray) and not isinstance(values, str):
        if not getattr(values, "ndim", 1) or not len(values):
            return 0
        within = _depth(values[0])
        return within + (within > 0 or len(values) > 1)
    return len(np.trim_zeros([size - 1 for size in getattr(values, "shape", None) or ()], "b"))


def _is_pair(values: Any, space: Any) -> bool:
    """Return whether these are an episode's observations and then its actions."""
    if not (isinstance(values, tuple | list) and len(values) == 2):
        return False
    return _depth(values[0]) > _depth(space)


def _is_two_lists(source: Any, space: Any) -> bool:
    """Return whether this is (each episode's observations, each episode's actions)."""
    if not (isinstance(source, tuple) and _is_pair(source, space)):
        return False
    return isinstance(source[0], list | np.ndarray) and _depth(source[0]) > _depth(space) + 1


def _is_one_episode(source: Any, space: Any) -> bool:
    if not isinstance(source, list | tuple | np.ndarray) or not getattr(source, "ndim", 1):
        return True
    if isinstance(source, np.ndarray) and source.dtype != object and space.shape:
        return source.ndim <= len(space.shape) + 1
    is_wide = isinstance(source, np.ndarray) and source.shape[1:] == (getattr(space, "n", 0),)
    if is_wide and np.isin(source, (0, 1)).all() and (np.sum(source, axis=1) == 1).all():
        raise InputError(f"The observations are one-hot. For {space}, give .argmax(axis=1).")
    if not len(source) or not isinstance(source[0], Iterable | np.generic | Real):
        return False
    if isinstance(source, tuple) and _is_pair(source, space):
        return not _is_pair(source[0], space)
    _refuse_tables(source[0], space)
    return _depth(source[0]) <= _depth(space)


def _parts(episode: Any, space: Any) -> tuple[Any, Any]:
    """Return an episode's observations, and its actions or None."""
    _refuse_tables(episode, space)
    if hasattr(episode, "obs"):  # imitation keeps a dict of arrays in a class of its own.
        observations = episode.obs.unwrap() if hasattr(episode.obs, "unwrap") else episode.obs
        return observations, getattr(episode, "acts", None)
    if not isinstance(episode, Iterable):
        raise InputError(
            f"An episode is a {type(episode).__name__}. Give an array of its observations, or a "
            "tuple (observations, actions)."
        )
    pair: Any = episode
    return (pair[0], pair[1]) if _is_pair(pair, space) else (episode, None)


def from_rollouts(episodes: Any) -> Trajectories:
    """Return `learn.Episodes` without their rewards."""
    kept = "observations", "last_observations", "lengths", "actions", "terminated"
    return Trajectories(**{name: getattr(episodes, name) for name in kept})


def from_minari(dataset: Any) -> Trajectories:
    """Return the episodes of an open Minari data set, with its environment."""
    from ulterior.learn.simulator import Recipe  # Tables need no Gymnasium.

    recipe = Recipe.from_spec(dataset.env_spec) if dataset.env_spec else None
    return replace(_from_minari_episodes(dataset), recipe=recipe)


def _from_minari_episodes(episodes: Any) -> Trajectories:
    def by_key(values: Any) -> Any:  # Minari keeps the rows of a Tuple space as a tuple of arrays.
        parts = dict(enumerate(values)) if isinstance(values, tuple) else values
        return {k: by_key(v) for k, v in parts.items()} if isinstance(parts, Mapping) else parts

    pairs, ends = [], []
    for episode in episodes:
        pairs.append((by_key(episode.observations), by_key(episode.actions)))
        ends.append(np.any(episode.terminations[-1:]))
        progress.report("Reading episodes", "", len(ends) / len(episodes))
    return Trajectories.from_episodes(pairs, terminated=np.array(ends))


def _from_examples(examples: Examples) -> Trajectories:
    if examples.episodes is None:
        raise InputError("These Examples do not say which episode each row is in. Give episodes.")
    plain = examples.as_plain_rows()
    offsets, order = grouped(np.unique(examples.episodes, return_inverse=True)[1], 0)
    columns = (np.split(each[order], offsets[1:-1]) for each in (plain.observations, plain.actions))
    names = () if plain is examples else examples.observations.dtype.names
    return Trajectories.from_episodes(zip(*columns, strict=True), names=names, recipe=plain.recipe)


def _from_demonstrations(
    shown: Demonstrations, first_state: Any, first_action: Any
) -> Trajectories:
    """An MDP counts from 0, and a `Discrete` space from its `start`."""
    if not shown.ordered or shown.weights is not None:
        raise InputError(
            "These Demonstrations are unordered or weighted. Give whole episodes, and repeat them "
            "with `select` in place of weights."
        )
    if (gaps := (np.diff(shown.steps) != 1) & (np.diff(shown.episode_of) == 0)).any():
        raise InputError(
            f"The demonstrations lack the step after {shown.describe(gaps.argmax())}. Give whole "
            "episodes, or make the later steps an episode of their own."
        )
    arrivals = shown.next_states[shown.offsets[1:] - 1]
    pairs = (
        ((np.append(states, last) if last >= 0 else states) + first_state, actions + first_action)
        for (states, actions), last in zip(shown, arrivals, strict=True)
    )
    # Without the MDP, an arrival that is not marked may yet be in a terminal state.
    ended = (arrivals == ENDED) | (shown.episodes == "ended")
    is_known = ended.all() or shown.episodes == "cut"
    return Trajectories.from_episodes(pairs, terminated=ended if is_known else None)


def _in_order_of_keys(given: Trajectories, keys: list[Any]) -> Trajectories:
    """A `Dict` space sorts its keys, so a table's columns are matched to them by name."""
    if given.observations.dtype == object:
        return given
    patterns = [re.compile(re.escape(name_key(str(key))) + r"\W?\d*\W?") for key in keys]
    names = list(map(name_key, given.names))
    order = [at for key in patterns for at, name in enumerate(names) if key.fullmatch(name)]
    if sorted(order) != list(range(len(names))):
        raise InputError(
            f"An observation has the keys {listing(map(repr, keys), 12)}, and the columns are "
            f"{listing(given.names, 12)}. Name each after its key, such as {keys[0]}_0."
        )
    seen, last = (
        rows.reshape(len(rows), -1)[:, order]
        for rows in (given.observations, given.last_observations)
    )
    ordered = tuple(given.names[at] for at in order)
    return replace(given, observations=seen, last_observations=last, names=ordered)


@dataclass(frozen=True)
class _Check:
    """Checks observations or actions against a space. `place` says where a row is."""

    kind: str
    place: Callable[[Any], str]
    names: tuple[str, ...] = ()

    def within(self, space: Any, batch: NDArray[Any]) -> NDArray[Any]:
        """Return the rows as the environment would give or take them."""
        if not isinstance(space, Mapping | Sequence):
            return self._numbers(space, batch)
        inner = _subspaces(space)
        if batch.dtype == object or batch.dtype.names:
            parts = [as_batch(ObservationPart((key,)).taken_from(batch)) for key in inner]
            if isinstance(space, Sequence) and len(batch[0]) != len(inner):
                raise self._misshapen(space, (len(batch[0]),))
        elif batch[0].size == _size(space):
            ends = np.cumsum(list(map(_size, inner.values())))
            parts = np.split(batch.reshape(len(batch), -1), ends[:-1], axis=1)
        else:
            raise self._misshapen(space, batch.shape[1:])
        columns = map(self.within, inner.values(), parts)
        rows = zip(*(each.tolist() if each.ndim == 1 else each for each in columns), strict=True)
        is_dict = isinstance(space, Mapping)
        return as_batch([dict(zip(inner, row, strict=True)) if is_dict else row for row in rows])

    def _numbers(self, space: Any, batch: NDArray[Any]) -> NDArray[Any]:
        if space.shape is None:
            raise InputError(f"The {self.kind}s of {space} have no fixed size. Wrap them in a Box.")
        if batch.dtype.kind not in "biuf":
            batch = as_floats(f"The {self.kind}s", batch.tolist())
        shape = batch.shape[1:]
        if shape != space.shape and (len(shape) > 1 or math.prod(shape) != _size(space)):
            raise self._misshapen(space, shape)
        values, (low, high) = batch.reshape(len(batch), *space.shape), _bounds(space)

        def require(right: Bools, remedy: str) -> None:
            if not (rows := right.reshape(len(right), -1).all(axis=1)).all():
                row = rows.argmin()
                raise InputError(f"{self.place(row)}: the {self.kind} is {values[row]}{remedy}")

        outside = f", which is not in the environment's {space}."
        if space.dtype.kind != "f":
            with np.errstate(invalid="ignore"):
                is_right = (values == np.floor(values)) & (values >= low) & (values <= high)
            require(is_right, f"{outside} Number the {self.kind}s as it does.")
            return values.astype(space.dtype)
        require(np.abs(values) <= np.finfo(space.dtype).max, "; every number must be finite.")
        if self.kind == "observation":  # Many environments overstep the bounds that they state.
            return values.astype(space.dtype)
        clipped = np.clip(values, low, high)
        is_near = np.isclose(values, clipped, rtol=_ROUNDING, atol=_ROUNDING)
        require(is_near, f"{outside} Scale or clip the actions as it did, or leave them out.")
        return np.asarray(clipped, space.dtype)

    def _misshapen(self, space: Any, shape: tuple[int, ...]) -> InputError:
        remedy = f"Give a row for each step, with the {self.kind} as the environment has it."
        if self.names:
            remedy = (
                f"The columns read are {listing(self.names, 12)}. Choose with --observations, and "
                "name the action's with --actions (observations= and actions= in Python)."
            )
        return InputError(
            f"{self.place(0)}: the {self.kind} has shape {shape}, but the environment's has "
            f"{counted(_size(space), 'number')}: {space}. {remedy}"
        )


def _subspaces(space: Any) -> dict[Any, Any]:
    return dict(space.items() if isinstance(space, Mapping) else enumerate(space))


def _size(space: Any) -> int:
    if isinstance(space, Mapping | Sequence):
        return sum(map(_size, _subspaces(space).values()))
    return math.prod(space.shape or ())


def _bounds(space: Any) -> tuple[Any, Any]:
    from gymnasium import spaces

    match space:
        case spaces.Discrete():
            return space.start, space.start + space.n - 1
        case spaces.MultiDiscrete():
            return space.start, space.start + space.nvec - 1
        case spaces.MultiBinary():
            return 0, 1
    return space.low, space.high
