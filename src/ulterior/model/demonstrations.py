"""What an expert was seen to do."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, members, offsets_of, segment_of
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.frames import is_frame, plain_array, same_rows
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.checking.alignment import by_label, is_labelled
from ulterior.model.labels import LabelColumn, Labels

UNKNOWN = -1
"""A next state that was not recorded."""

ENDED = -2
"""The next state of a step that ended its episode."""

WeightKind: TypeAlias = Literal["frequency", "sampling"]
Stopping: TypeAlias = Literal["cut", "ended"]


class Episode(NamedTuple):
    states: Ints
    actions: Ints


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Demonstrations(Saveable):
    """Observed decisions, as state and action indices.

    Args:
        states, actions: One integer array of each for every episode, of any lengths. An episode
            may have one more state than actions: where it ended up. It may be cut short at either
            end. The action in a terminal state is ignored.
        first_step: The time of each episode's first decision, which matters with a horizon.
        frequency_weights: How many identical episodes each one stands for.
        sampling_weights: Each episode's inverse probability of being in the sample.
        groups: {name: a label for each episode}, by which errors can be clustered.
        episodes: "ended" if each episode came to its end with its last step, or "cut" if it went
            on unrecorded. It is needed only where the choices seem to decide where they stop.

    Attributes:
        states, actions, next_states, steps: One entry for each row, with episodes end to end.
        offsets: Episode e owns the rows `offsets[e]` to `offsets[e + 1] − 1`.
        ordered: False for unordered draws, where each row is alone and its time is unknown.
        weights: One for each row, or None; and `weight_kind` says what they mean.
        groups: {name: a column of labels, with a code for each row}.
        episode_labels: What each episode is called.

    Example:
        >>> Demonstrations(states=[[0, 1, 1], [2, 0]], actions=[[1, 0, 0], [1]])
        Demonstrations(2 episodes, 4 steps)
    """

    states: Ints
    actions: Ints
    next_states: Ints
    steps: Ints
    offsets: Ints
    ordered: bool
    weights: Floats | None
    weight_kind: WeightKind | None
    groups: dict[str, LabelColumn]
    episode_labels: Labels
    episodes: Stopping | None

    def __init__(
        self,
        states: Iterable[ArrayLike],
        actions: Iterable[ArrayLike],
        *,
        first_step: ArrayLike = 0,
        frequency_weights: ArrayLike | None = None,
        sampling_weights: ArrayLike | None = None,
        groups: Mapping[str, Iterable[Any]] | None = None,
        episodes: Stopping | None = None,
    ) -> None:
        weights, kind = pick_weights(frequency_weights, sampling_weights)
        given = {"states": states, "actions": actions, "weights": weights, "first_step": first_step}
        given |= {f"group {name!r}": labels for name, labels in (groups or {}).items()}
        states, actions, weights, first_step, *labels_of_groups = same_rows(given)
        visited, n_visited = _joined("states", states)
        taken, lengths = _joined("actions", actions)
        _check_lengths(n_visited, lengths)
        offsets = offsets_of(lengths)
        episode = segment_of(offsets)
        position = np.arange(len(taken)) - offsets[episode]
        at = offsets_of(n_visited)[episode] + position
        following = np.append(visited, UNKNOWN)[at + 1]

        def for_each_row(name: str, values: Any) -> Any:
            if values.shape != lengths.shape:
                raise InputError(
                    f"{name} has shape {values.shape}; give {lengths.shape}, one for each."
                )
            return values[episode]

        starts = _indices("first_step", plain_array(first_step))
        if weights is not None:
            weights = for_each_row("weights", as_floats("weights", weights))
        columns = dict(zip(groups or {}, map(LabelColumn.of, labels_of_groups), strict=True))
        made = self.from_rows(
            visited[at],
            taken,
            offsets,
            next_states=np.where(position + 1 < n_visited[episode], following, UNKNOWN),
            steps=position + (for_each_row("first_step", starts) if starts.ndim else starts),
            weights=weights,
            weight_kind=kind,
            groups={name: (for_each_row(name, at), of) for name, (at, of) in columns.items()},
            episodes=episodes,
        )
        vars(self).update(vars(made))

    @classmethod
    def unordered(cls, states: ArrayLike, actions: ArrayLike, **options: Any) -> Self:
        """Return independent (state, action) draws, from two flat arrays.

        Takes the weights and groups of the constructor, with one entry for each draw.
        """
        groups = options.pop("groups", None) or {}
        named = {f"group {name!r}": labels for name, labels in groups.items()}
        matched = same_rows({"states": states, "actions": actions} | options | named)
        options = dict(zip(options, matched[2:], strict=False))
        options["groups"] = dict(zip(groups, matched[2 + len(options) :], strict=True))
        columns = [plain_array(values) for values in matched[:2]]
        if any(column.ndim != 1 for column in columns):
            raise InputError("Unordered draws are two flat arrays: the states and the actions.")
        draws = cls(columns[0][:, None], columns[1][:, None], **options)
        vars(draws).update(ordered=False)
        return draws

    @classmethod
    def from_rows(
        cls,
        states: Ints,
        actions: Ints,
        offsets: Ints,
        *,
        next_states: Ints,
        steps: Ints | None = None,
        ordered: bool = True,
        weights: Floats | None = None,
        weight_kind: WeightKind | None = None,
        groups: Mapping[str, tuple[Ints, Labels]] | None = None,
        episode_labels: Labels | None = None,
        episodes: Stopping | None = None,
    ) -> Self:
        """Return demonstrations from arrays laid out as the attributes are."""
        if episodes is not None:
            check_choice("episodes", episodes, ("cut", "ended"))
        if steps is None:
            steps = np.arange(len(states)) - offsets[segment_of(offsets)]
        made = cls.__new__(cls)
        vars(made).update(
            states=states.astype(np.int32, copy=False),
            actions=actions.astype(np.int32, copy=False),
            next_states=next_states.astype(np.int32, copy=False),
            steps=steps,
            offsets=offsets,
            ordered=ordered,
            weights=weights,
            weight_kind=weight_kind,
            groups={name: LabelColumn(*column) for name, column in (groups or {}).items()},
            episode_labels=episode_labels or Labels(len(offsets) - 1),
            episodes=episodes,
        )
        if not len(states):
            raise InputError("The demonstrations hold no decisions.")
        if weights is not None:
            if len(bad := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))):
                raise InputError(f"{made.describe(bad[0])}: the weight is {weights[bad[0]]:g}.")
            if not weights.any():
                raise InputError("Every weight is zero.")
        return made

    @classmethod
    def from_saved_fields(cls, saved: dict[str, Any]) -> Self:
        return cls.from_rows(**saved)

    @property
    def n_episodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def n_steps(self) -> int:
        return len(self.states)

    @cached_property
    def episode_of(self) -> Ints:
        """Each row's episode."""
        return segment_of(self.offsets)

    def counted_weights(self, rows: Ints | Bools | slice) -> Floats:
        """Return how many observations each of `rows` counts as."""
        if self.weights is None:
            return np.broadcast_to(1.0, len(self.states[rows]))
        weights = self.weights[rows]
        if self.weight_kind == "sampling" and weights.any():  # Only their proportions matter.
            return np.asarray(weights / weights[weights > 0].mean())
        return weights

    def __len__(self) -> int:
        return self.n_episodes

    def __iter__(self) -> Iterator[Episode]:
        for first, stop in zip(self.offsets[:-1], self.offsets[1:], strict=True):
            yield Episode(self.states[first:stop], self.actions[first:stop])

    def select(self, episodes: ArrayLike) -> Self:
        """Return the episodes that these indices, or this mask, pick. They may repeat."""
        if is_labelled(episodes) and plain_array(episodes).dtype == np.bool_:
            episodes = by_label("The mask", episodes, {"episode": self.episode_labels})
        picked = np.arange(self.n_episodes)[np.asarray(episodes)]
        offsets, rows = members(self.offsets, picked)
        by_row = "states", "actions", "next_states", "steps"
        return self.replace(
            **{name: getattr(self, name)[rows] for name in by_row},
            offsets=offsets,
            weights=None if self.weights is None else self.weights[rows],
            groups={name: (codes[rows], labels) for name, (codes, labels) in self.groups.items()},
            episode_labels=Labels(len(picked), self.episode_labels.values[picked]),
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values for some attributes, such as `weights`."""
        return self.from_rows(**self.saved_fields() | changes)

    def describe(self, row: int | np.integer[Any]) -> str:
        """Return where a row is, for a message."""
        if not self.ordered:
            return f"draw {row}"
        return f"episode {self.episode_labels[self.episode_of[row]]!r}, step {self.steps[row]}"

    def __repr__(self) -> str:
        if not self.ordered:
            return f"Demonstrations({counted(self.n_steps, 'unordered draw')})"
        sizes = counted(self.n_episodes, "episode"), counted(self.n_steps, "step")
        return f"Demonstrations({', '.join(sizes)})"


@dataclass(frozen=True, eq=False)
class Occupancy(Saveable):
    """An expert's exact occupancy, in place of a sample: what `ulterior.occupancy` returns.

    Attributes:
        masses: The discounted occupancy (S, A), or that of each step (H, S, A). Or visits to
            states alone, (S,), (H, S) or (H, S, 1), if no feature uses the action. Any scale will
            do, except that a sum over time must count expected visits in one episode if the MDP
            has both a horizon and a way to end, or if the unseen actions decide whether it ends.
            A frame, a Series or a mapping is matched by its labels.
    """

    masses: Floats

    def __post_init__(self) -> None:
        if is_labelled(self.masses):  # It is checked once there are labels to match; see `over`.
            return
        masses = as_floats("occupancy", self.masses).copy()
        if not (np.isfinite(masses).all() and masses.min(initial=0) >= 0 and masses.any()):
            raise InputError("An occupancy must be finite, never negative, and not all zero.")
        object.__setattr__(self, "masses", masses)

    def over(self, states: Labels, actions: Labels) -> "Occupancy":
        """Return it as an array in the order of these labels."""
        if not is_labelled(self.masses):
            return self
        return Occupancy(
            by_label("occupancy", self.masses, {"state": states, "action": actions}, fill=0)
        )


def pick_weights(frequency: Any, sampling: Any) -> tuple[Any, WeightKind | None]:
    """Return whichever weights were given, and their kind."""
    if frequency is not None and sampling is not None:
        raise InputError("Give frequency weights or sampling weights, not both.")
    if frequency is not None:
        return frequency, "frequency"
    return sampling, None if sampling is None else "sampling"


def _joined(name: str, episodes: Any) -> tuple[Ints, Ints]:
    """Return the episodes end to end, and their lengths."""
    if is_frame(episodes) or isinstance(episodes, Mapping):
        raise InputError(
            f"{name} must be arrays, one for every episode. For a table, use read_steps."
        )
    if isinstance(episodes, np.ndarray) and episodes.ndim == 2:
        episodes = plain_array(episodes)
        return _indices(name, episodes.ravel()), np.full(len(episodes), episodes.shape[1])
    try:
        parts = list(episodes)
        lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        joined = _end_to_end(parts)
    except (TypeError, ValueError):
        joined = np.zeros((0, 0))
    if joined.ndim != 1:
        raise InputError(
            f"{name} must hold one flat array for every episode. For a single episode, wrap it in "
            "a list; for independent draws, use Demonstrations.unordered."
        )
    return _indices(name, joined), lengths


def _end_to_end(parts: list[Any]) -> Any:
    is_masked = np.ma.MaskedArray in set(map(type, parts))
    join: Any = np.ma.concatenate if is_masked else np.concatenate
    return plain_array(join(parts)) if parts else np.zeros(0)


def _indices(name: str, values: Any) -> Ints:
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be integer indices, with none missing. For labels, use read_steps."
        )
    with np.errstate(invalid="ignore"):
        whole: Ints = values.astype(np.int32)
    if (wrong := whole != values).any():
        raise InputError(f"{name} holds {values[wrong].flat[0]}, which is not an index.")
    return whole


def _check_lengths(n_states: Ints, n_actions: Ints) -> None:
    if len(n_states) != len(n_actions):
        raise InputError(
            f"There are states for {counted(len(n_states), 'episode')}, but actions for "
            f"{len(n_actions):,}."
        )
    if len(bad := np.flatnonzero((n_states != n_actions) & (n_states != n_actions + 1))):
        raise InputError(
            f"Episode {bad[0]} has {counted(n_states[bad[0]], 'state')} and "
            f"{counted(n_actions[bad[0]], 'action')}. Give a state for each action, and "
            "optionally the final one."
        )
