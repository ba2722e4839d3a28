"""Action masks, which say what may be done in a state, from the forms that environments give.

A mask has a flag for each action. Where an action has several components, it has a flag for each
value of each: in a tuple as in Gymnasium, or end to end as in sb3-contrib.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError
from ulterior.core.text import listing
from ulterior.core.types import Bools, Floats, Ints

# Its exponential is exactly 0, as that of −∞ is, but differences and products with 0 are not NaN.
_FORBIDDEN_LOGIT = -1e30


def masked(logits: Floats, masks: Bools | None) -> Floats:
    """Return logits whose softmax gives no probability to what `masks` forbids."""
    return logits if masks is None else np.where(masks, logits, _FORBIDDEN_LOGIT)


def masks_at(masks: Bools | None, rows: Any) -> Bools | None:
    return None if masks is None else masks[rows]


def joined_masks(parts: Sequence[Bools | None], lengths: Sequence[int]) -> Bools | None:
    """Lay masks end to end. A part that has none allows everything; None if no part has any."""
    if not (widths := [part.shape[1] for part in parts if part is not None]):
        return None
    pairs = zip(parts, lengths, strict=True)
    return np.concatenate([np.ones((n, widths[0]), bool) if p is None else p for p, n in pairs])


@dataclass(frozen=True, eq=False)
class MaskLayout:
    """The first value and the number of values of each component of an action."""

    starts: Ints
    sizes: Ints
    _latest: list[Any] = field(default_factory=list, repr=False)

    @classmethod
    def for_space(cls, space: Any) -> Self | None:
        """Return the layout for a Gymnasium action space, or None if it is not discrete."""
        from gymnasium import spaces

        match space:
            case spaces.Discrete():
                return cls(np.array([space.start], int), np.array([space.n], int))
            case spaces.MultiDiscrete():
                return cls(space.start.ravel().astype(int), space.nvec.ravel().astype(int))
            case spaces.MultiBinary():
                return cls(np.zeros(space.shape, int).ravel(), np.full(space.shape, 2).ravel())
        return None

    @classmethod
    def spanning(cls, actions: Ints) -> Self:
        """Return the layout of the smallest space that holds these actions."""
        rows = actions.reshape(len(actions), -1).astype(int)
        return cls(rows.min(axis=0), np.ptp(rows, axis=0) + 1)

    @cached_property
    def width(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def offsets(self) -> Ints:
        """Each component's first flag."""
        return np.asarray(self.sizes.cumsum() - self.sizes)

    def read(self, masks: Sequence[Any]) -> "Masks":
        """Return the masks of some states, checked. None stands for one that allows everything."""
        flags = self._flags(masks)
        open_ = np.logical_or.reduceat(flags, self.offsets, axis=1)
        if np.count_nonzero(open_) < open_.size:
            mask = masks[int(open_.all(axis=1).argmin())]
            raise InputError(
                f"The action mask {mask} allows no action. Allow one, or end the episode there."
            )
        return Masks(self, flags)

    def _flags(self, masks: Sequence[Any]) -> Bools:
        if isinstance(masks, np.ndarray) or all(type(mask) is np.ndarray for mask in masks):
            with suppress(ValueError):  # Their shapes differ.
                rows = np.asarray(masks)
                if rows.shape[1:] == (self.width,) and rows.dtype.kind in "biu":
                    flags = rows.astype(bool)
                    if not np.count_nonzero(flags != rows):
                        return flags
        flags = np.ones((len(masks), self.width), bool)
        for row, mask in enumerate(masks):
            if mask is not None:
                flags[row] = self._flags_of(mask)
        return flags

    def _flags_of(self, mask: Any) -> NDArray[Any]:
        pieces = _pieces(mask)
        flat = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        sizes = [len(piece) for piece in pieces]
        if sizes != [self.width] and sizes != self.sizes.tolist():
            wanted = f"the {self.width} actions"
            if len(self.sizes) > 1:
                wanted = f"the {' + '.join(map(str, self.sizes))} values of an action's components"
            raise InputError(f"The action mask is {mask!r}; give a flag for each of {wanted}.")
        if flat.dtype != bool and not set(flat.tolist()) <= {0, 1}:
            raise InputError(
                f"The action mask is {mask!r}; give 1 or True for what is allowed, and 0 or False "
                "for what is not."
            )
        return flat

    def columns(self, actions: NDArray[Any]) -> tuple[Ints, bool]:
        """Return the flags that each action needs, and whether that is simply each flag in turn."""
        if not self._latest or self._latest[0] is not actions:  # A policy asks at every step.
            columns = self._columns(actions)
            is_whole = np.array_equal(columns, np.arange(self.width)[:, None])
            self._latest[:] = actions, columns, is_whole
        return self._latest[1], self._latest[2]

    def _columns(self, actions: NDArray[Any]) -> Ints:
        rows = actions.reshape(len(actions), -1)
        if rows.dtype.kind in "biuf" and rows.shape[1] == len(self.sizes):
            positions = rows.astype(int) - self.starts
            if ((positions >= 0) & (positions < self.sizes)).all():
                return np.asarray(positions + self.offsets)
        raise InputError(
            f"The policy's actions, {listing(actions.tolist(), 8)}, are not all the environment's."
        )

    def from_allowed(self, allowed: Bools, actions: NDArray[Any]) -> "Masks":
        """Undo `Masks.over`, given every action of the space."""
        needs = np.zeros((len(actions), self.width), bool)
        np.put_along_axis(needs, self._columns(actions), True, axis=1)
        return Masks(self, allowed @ needs)

    def any_allowed(self, mask: Any) -> Ints:
        """Return the components of the first action that `mask` allows, if it allows any."""
        pieces = np.split(self._flags([mask])[0], self.offsets[1:])
        return np.asarray(self.starts + [piece.argmax() for piece in pieces])


def _pieces(mask: Any) -> list[NDArray[Any]]:
    """Return the runs of flags within a mask that may be nested."""
    if not isinstance(mask, list | tuple):
        mask = np.atleast_1d(mask)
    if len(mask) and (isinstance(mask[0], list | tuple) or np.ndim(mask[0])):
        return [piece for part in mask for piece in _pieces(part)]
    return [np.asarray(mask)]


class Masks(NamedTuple):
    """The checked masks of some states: a row of `flags` for each, with components end to end."""

    layout: MaskLayout
    flags: Bools

    def over(self, actions: NDArray[Any]) -> Bools:
        """Return whether each state allows each of a policy's `actions`, which must leave one."""
        columns, is_whole = self.layout.columns(actions)
        if is_whole:
            return self.flags
        allowed = np.asarray(self.flags[:, columns].all(axis=2))
        if not (open_ := allowed.any(axis=1)).all():
            raise InputError(
                f"The action mask {self.flags[open_.argmin()].astype(int)} allows none of the "
                "actions that the policy knows. Clone it with env=, so that it knows them all."
            )
        return allowed


def allowed_by(masks: Any, n_states: int, n_actions: int, vectors: Ints | None = None) -> Bools:
    """Return (states, actions) flags from a user's masks, for a policy with these actions.

    Args:
        vectors: The actions, if they have components. A mask may then also have a flag for each.
    """
    if not hasattr(masks, "__len__") or len(masks) != n_states:
        raise InputError(f"Give an action mask for each of the {n_states:,} observations.")
    masks = masks if isinstance(masks, list | tuple) else np.asarray(masks)
    if vectors is not None and n_states:
        layout = MaskLayout.spanning(vectors)
        if [len(piece) for piece in _pieces(masks[0])] != [n_actions]:
            return layout.read(masks).over(vectors)
        if layout.width == n_actions and len(layout.sizes) > 1:
            raise InputError(
                f"The {n_actions} flags of this action mask could be for whole actions or for "
                "their components' values. Give a tuple with a mask for each component."
            )
    return MaskLayout(np.array([0]), np.array([n_actions])).read(masks).flags
