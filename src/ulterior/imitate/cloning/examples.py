"""Observations of any kind, each with the action that an expert took."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError
from ulterior.core.frames import same_rows
from ulterior.core.text import counted
from ulterior.core.types import Ints
from ulterior.model.policies.distributions import Distribution
from ulterior.model.policies.encoding import Encoder, SavesBatches, as_batch, as_column

if TYPE_CHECKING:
    from ulterior.learn.simulator import Recipe


@dataclass(frozen=True, eq=False, repr=False)
class Examples(SavesBatches):
    """A row for each decision. `io.read_examples` and `io.read_minari` return one.

    Attributes:
        episodes: Each row's episode, if that is known.
        encoder, distribution: The kinds of observation and action, if the source states them.
        env_id, recipe: Their Gymnasium environment and how to make it, if the source states that.
    """

    observations: NDArray[Any]
    actions: NDArray[Any]
    episodes: Ints | None = None
    encoder: Encoder | None = None
    distribution: Distribution | None = None
    env_id: str | None = None
    recipe: "Recipe | None" = None

    @classmethod
    def of(cls, observations: Any, actions: Any = None, episodes: Any = None) -> Self:
        """Return checked decisions of arrays, `Episodes`, `Trajectories` or `Demonstrations`."""
        given = {"observations": observations, "actions": actions, "episodes": episodes}
        observations, actions, episodes = same_rows(given)
        if actions is None:
            made = observations if isinstance(observations, cls) else cls._gathered(observations)
        else:
            rows = np.asarray(actions) if hasattr(actions, "columns") else actions
            made = cls(as_batch(observations), as_column("actions", rows))
        if episodes is not None:
            numbers = np.unique(as_column("episodes", episodes), return_inverse=True)[1]
            made = replace(made, episodes=numbers)
        if not made.observations.ndim or not len(made.observations):
            raise InputError("There are no decisions. Give a row for each.")
        for name, column in (("actions", made.actions), ("episodes", made.episodes)):
            if column is not None and column.shape[:1] != made.observations.shape[:1]:
                raise InputError(
                    f"There are {counted(len(made.observations), 'observation')}, but {name} has "
                    f"shape {column.shape}. Give one for each, and leave out final observations."
                )
        return made

    @classmethod
    def _gathered(cls, source: Any) -> Self:
        if hasattr(source, "last_observations"):
            if source.actions is None:
                raise InputError("These trajectories have no actions, and cloning needs them.")
            recipe = getattr(source, "recipe", None)
            made = cls(source.observations, source.actions, source.episodes, recipe=recipe)
            return replace(made, env_id=recipe.id if recipe else None)
        if hasattr(source, "episode_of"):
            if source.weights is not None:
                raise InputError("Cloning takes no weights. Repeat the episodes with `select`.")
            acted = source.actions >= 0  # Nothing is decided in a terminal state.
            return cls(source.states[acted], source.actions[acted], source.episode_of[acted])
        raise InputError(
            f"Give the actions as well as this {type(source).__name__}. For a file, use "
            "io.read_examples, and for a Minari data set, io.read_minari."
        )

    def as_plain_rows(self) -> Self:
        """Return these decisions with a table's columns in order, as an environment gives them."""
        names = self.observations.dtype.names
        if not names or (self.encoder and not self.encoder.names):
            return self
        columns = [self.observations[name] for name in names]
        rows = columns[0] if len(columns) == 1 else np.column_stack(columns)
        return replace(self, observations=rows, encoder=None)

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        return f"Examples({len(self):,})"
