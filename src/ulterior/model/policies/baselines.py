"""Models of Stable-Baselines3 and sb3-contrib, known by their `predict` and never imported."""

import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.types import Bools, Floats, Seed
from ulterior.model.policies.masks import Masks


class Predicts(Protocol):
    """A Stable-Baselines3 model, its `policy`, or anything with their `predict`."""

    def predict(self, observation: Any, *, deterministic: bool = False) -> tuple[Any, Any]:
        """Return an action for each of a batch of observations, and any recurrent state."""


class BaselinesModel:
    """Asks such a model about many observations at once, in the units that it was trained in.

    Attributes:
        takes_masks: Whether it keeps to action masks, as MaskablePPO does.
    """

    def __init__(self, model: Any, takes_masks: bool) -> None:
        self._model, self.takes_masks = model, takes_masks
        self._normaliser = getattr(model, "get_vec_normalize_env", lambda: None)()
        self._exploration_rate: float | None = getattr(model, "exploration_rate", None)
        self._state: Any = None
        self._episodes: list[int] = []
        # An on-policy model keeps this only under VecNormalize, whose statistics its file lacks.
        was_normalised = getattr(model, "_last_original_obs", None) is not None
        if was_normalised and hasattr(model, "rollout_buffer") and self._normaliser is None:
            warnings.warn(
                "This model was trained under VecNormalize, but was loaded without it. If that "
                "scaled its observations, load it with env=VecNormalize.load(...).",
                UlteriorWarning,
                stacklevel=2,
            )

    @classmethod
    def of(cls, policy: Any) -> Self | None:
        """Return the adapter for `policy`, or None if it is no such model or can `act` itself."""
        if hasattr(policy, "act") or not callable(predict := getattr(policy, "predict", None)):
            return None
        try:
            parameters = inspect.signature(predict).parameters
        except ValueError:  # It is compiled.
            return None
        return cls(policy, "action_masks" in parameters) if "deterministic" in parameters else None

    def actions(
        self,
        observations: NDArray[Any],
        seed: Seed,
        greedy: bool,
        masks: Masks | None = None,
        episodes: list[int] | None = None,
    ) -> NDArray[Any]:
        """Return an action for each observation.

        Args:
            episodes: Each observation's, in rising order, if the calls follow some episodes step
                by step. Only then can a recurrent model keep its state.
        """
        rng, options = np.random.default_rng(seed), self._memory(episodes)
        if masks and self.takes_masks:
            options["action_masks"] = masks.flags
        # DQN would explore in all rows or in none, and by NumPy's global generator.
        is_sure = greedy or self._exploration_rate is not None
        with _seeded(None if is_sure else rng), self._explained():
            given = self._given(observations)
            actions, self._state = self._model.predict(given, deterministic=is_sure, **options)
        if self._state is not None and episodes is None:
            raise _needs_episodes()
        space = getattr(self._model, "action_space", None)
        actions = np.array(actions, getattr(space, "dtype", None))
        if actions.shape[:1] != (len(observations),):
            raise InputError(
                f"For {len(observations):,} observations, the model gave shape {actions.shape}."
            )
        if self._exploration_rate and not greedy:
            explores = rng.random(len(actions)) < self._exploration_rate
            actions[explores] = rng.integers(self._model.action_space.n, size=explores.sum())
        return np.asarray(actions)

    def _memory(self, episodes: list[int] | None) -> dict[str, Any]:
        earlier, self._episodes = self._episodes, episodes or []
        if self._state is None:
            return {}
        kept = np.searchsorted(earlier, self._episodes)
        state = tuple(part[:, kept] for part in self._state)  # (layers, episodes, units)
        return {"state": state, "episode_start": np.zeros(len(kept), bool)}

    def probabilities(self, observations: NDArray[Any], masks: Bools | None = None) -> Floats:
        """Return π(a|s) with a row for each observation, for a model with `Discrete` actions."""
        network = getattr(self._model, "policy", self._model)
        if hasattr(network, "lstm_actor"):
            raise _needs_episodes()
        space = getattr(self._model, "action_space", None)
        if space is None or type(space).__name__ != "Discrete":
            raise InputError(f"The model's actions are {space}, and here they must be Discrete.")
        if not hasattr(network, "get_distribution"):
            rate, best = self._exploration_rate or 0.0, self.actions(observations, None, True)
            return np.asarray(rate / space.n + (1 - rate) * np.equal.outer(best, range(space.n)))
        options = {"action_masks": masks} if self.takes_masks else {}
        network.set_training_mode(False)
        with self._explained():
            tensor, _ = network.obs_to_tensor(self._given(observations))
        chances = network.get_distribution(tensor, **options).distribution.probs
        table = np.array(chances.tolist())
        return np.asarray(table / table.sum(axis=1, keepdims=True))

    def _given(self, observations: NDArray[Any]) -> Any:
        batch: Any = observations.copy()
        if batch.dtype == object and isinstance(batch[0], Mapping):
            batch = {key: np.array([row[key] for row in batch]) for key in batch[0]}
        return batch if self._normaliser is None else self._normaliser.normalize_obs(batch)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(
                f"The model cannot read these observations: {str(error).rstrip('.')}. Give the "
                "environment the wrappers that it was trained with, such as a stack of frames."
            ) from error


def _needs_episodes() -> InputError:
    return InputError(
        "A recurrent model acts on a whole episode, and cannot be asked about single states. "
        "Record it with collect_episodes, and learn from those."
    )


@contextmanager
def _seeded(rng: np.random.Generator | None) -> Iterator[None]:
    """Have PyTorch draw from `rng` on the CPU, and leave its own stream as it was."""
    if rng is None or (torch := sys.modules.get("torch")) is None:
        yield
        return
    before = torch.default_generator.get_state()
    torch.default_generator.manual_seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        torch.default_generator.set_state(before)
