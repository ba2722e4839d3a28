"""Policies with parameters to learn: tabular softmax, linear and neural."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import distinct
from ulterior.core.checks import check_choice, check_count
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.resources import require_memory
from ulterior.core.types import Bools, Floats, Ints, Seed
from ulterior.model.labels import Labels
from ulterior.model.pairs import END, Pairs
from ulterior.model.policies.approximators import (
    MLP,
    Approximator,
    Jacobian,
    Linear,
    Lookup,
    has_jax,
    rescaled,
)
from ulterior.model.policies.distributions import (
    Categorical,
    Distribution,
    Noise,
    distribution_for_space,
)
from ulterior.model.policies.encoding import Encoder, as_column
from ulterior.model.policies.masks import Masks, allowed_by, masked, masks_at
from ulterior.model.policies.tabular import StochasticPolicy

FAMILIES = ("auto", "tabular", "linear", "neural")
HIDDEN = (32, 32)
_OUTPUTS_AT_ONCE = 1 << 24


class BatchedPolicy(Saveable, ABC):
    """A policy that reads observations with `encoder`, and answers many of them at once."""

    encoder: Encoder
    distribution: Distribution

    @abstractmethod
    def having_seen(self, observations: Any) -> Self:
        """Return this policy in units that are standardised on these observations as well."""

    @abstractmethod
    def inputs(self, observations: Any) -> NDArray[Any]:
        """Return observations as the policy's function takes them."""

    @abstractmethod
    def draw_for(
        self, inputs: NDArray[Any], rng: Noise | None, masks: Bools | None = None
    ) -> NDArray[Any]:
        """Return a draw from `distribution` for each input, or without `rng` the mode.

        Args:
            masks: Which draws are allowed, with a row for each input.
        """

    def draw(
        self, observations: Any, rng: Noise | None, masks: Bools | None = None
    ) -> NDArray[Any]:
        """Like `draw_for`, given observations."""
        return self.draw_for(self.inputs(observations), rng, masks)

    def drawing(self) -> Callable[[Any, Noise | None, Bools | None], NDArray[Any]]:
        """Return `draw` for use at every step of some episodes that run side by side."""
        return self.draw

    @abstractmethod
    def _logits(self, inputs: NDArray[Any]) -> Floats: ...

    def action_labels(self) -> Labels:
        """Return the labels of its actions, or raise if those are continuous."""
        return self._choices().labels

    def act(
        self,
        observation: Any,
        *,
        step: int | None = None,
        greedy: bool = False,
        seed: Seed = None,
        mask: Any = None,
    ) -> Any:
        """Return an action that `env.step` accepts; see `Policy.act`.

        Args:
            mask: Which actions are allowed: a flag for each of `action_labels`. For actions with
                several components, it may also be in Gymnasium's form or in sb3-contrib's.
        """
        masks = None if mask is None else [mask]
        actions = self.act_batch([observation], greedy=greedy, seed=seed, masks=masks)
        return actions.item() if actions.ndim == 1 else actions[0]

    def act_batch(
        self, observations: Any, *, greedy: bool = False, seed: Seed = None, masks: Any = None
    ) -> Any:
        """Return an array with an action for each of `observations`, within any `masks`."""
        rng, inputs = None if greedy else np.random.default_rng(seed), self.inputs(observations)
        return self.distribution.to_actions(self.draw_for(inputs, rng, self._read(masks, inputs)))

    def action_probabilities(self, observations: Any, *, masks: Any = None) -> Floats:
        """Return π(a|s) with a row for each observation, in the order of `action_labels`."""
        return np.exp(self._log_probabilities(observations, masks))

    def _log_probabilities(self, observations: Any, masks: Any = None) -> Floats:
        choices, inputs = self._choices(), self.inputs(observations)
        return choices.log_probabilities(masked(self._logits(inputs), self._read(masks, inputs)))

    def allowed(self, masks: Masks | None) -> Bools | None:
        """Return which draws an environment's masks allow. A clone may lack some of its actions."""
        return None if masks is None else masks.over(self._choices().actions)

    def _read(self, masks: Any, inputs: NDArray[Any]) -> Bools | None:
        if masks is None:
            return None
        if not isinstance(choices := self.distribution, Categorical):
            raise InputError("This policy's actions are continuous, so they take no mask.")
        return allowed_by(masks, len(inputs), choices.n_outputs, choices.vectors)

    def over_pairs(self, pairs: Pairs, observations: Any = None) -> StochasticPolicy:
        """Return this policy on an MDP: matched by label, and confined to available actions.

        Args:
            observations: What the policy sees in each state. By default the state's label.
        """
        seen = pairs.state_labels.values if observations is None else observations
        logs, taken = self._log_probabilities(seen), self.columns_of(pairs)
        logs = np.where(taken < 0, -np.inf, logs[pairs.states, taken])
        # A state where it would take none of the available actions gets them all equally.
        logs = np.maximum(logs, np.finfo(float).min)
        odds = np.exp(logs - np.maximum.reduceat(logs, pairs.offsets[:-1])[pairs.states])
        return StochasticPolicy(pairs, odds / pairs.sum_by_state(odds)[pairs.states])

    def columns_of(self, pairs: Pairs) -> Ints:
        """Return each pair's position among the policy's actions, or −1 if it has none there."""
        columns = self.action_labels().find(pairs.action_labels.values)
        if columns.max() < 0:
            raise InputError(f"The policy has no action {pairs.action_labels[0]!r} of the MDP's.")
        return np.where(pairs.actions == END, -1, columns[pairs.actions])

    def _choices(self) -> Categorical:
        if not isinstance(self.distribution, Categorical):
            raise InputError("This policy's actions are continuous, so they have no probabilities.")
        return self.distribution


@dataclass(frozen=True, eq=False, repr=False)
class ParametricPolicy(BatchedPolicy):
    """π(·|s) = `distribution` at the outputs of `function` for the encoded observation s.

    Algorithms reach it only through `inputs`, `outputs` and `jacobian`, so each serves every
    family, for discrete and continuous actions alike.

    Attributes:
        parameters: One flat vector: the function's, then the distribution's shared outputs.
    """

    encoder: Encoder
    function: Approximator
    distribution: Distribution
    parameters: Floats

    @property
    def hidden(self) -> tuple[int, ...]:
        """The width of each hidden layer."""
        return tuple(getattr(self.function, "sizes", ())[1:-1])

    @property
    def family(self) -> str:
        return {Lookup: "tabular", Linear: "linear", MLP: "neural"}[type(self.function)]

    def with_parameters(self, parameters: Floats) -> Self:
        return replace(self, parameters=parameters)

    def having_seen(self, observations: Any) -> Self:
        old, new = self.encoder, self.encoder.having_seen(observations)
        if new is old or isinstance(self.function, Lookup):
            return self
        shift, scale = np.asarray(new.mean - old.mean) / old.scale, new.scale / old.scale
        parameters = rescaled(self.function, self.parameters, shift, scale)
        return replace(self, encoder=new, parameters=parameters)

    def inputs(self, observations: Any) -> NDArray[Any]:
        if isinstance(self.function, Lookup):
            return self.encoder.states(observations)
        return self.encoder.features(observations)

    def outputs(self, inputs: NDArray[Any], masks: Bools | None = None) -> Floats:
        """Return the distribution's arguments, with a row for each input.

        Args:
            masks: Which actions each row allows, as in `Episodes`. The others get probability 0.
        """
        return masked(self._widened(self._evaluate(inputs), self.parameters), masks)

    def jacobian(self, inputs: NDArray[Any]) -> Jacobian:
        """Return the derivative of `outputs` by the parameters."""
        n_own, n_outputs = self._n_own, self.distribution.n_outputs
        push, pull = self.function.jacobian(self.parameters[:n_own], inputs)
        return Jacobian(
            lambda change: self._widened(push(change[:n_own]), change),
            lambda weights: np.append(pull(weights[:, :n_outputs]), weights[:, n_outputs:].sum(0)),
        )

    def draw_for(
        self, inputs: NDArray[Any], rng: Noise | None, masks: Bools | None = None
    ) -> NDArray[Any]:
        if rng is None and masks is None and isinstance(self.function, Lookup):
            states, rows = distinct(inputs)  # There may be thousands of actions, and few states.
            return self.distribution.draw(self.outputs(states), None)[rows]
        block = max(_OUTPUTS_AT_ONCE // self.distribution.n_outputs, 1)
        # Only a plain generator gives the same draws in blocks as in one call.
        if len(inputs) <= block or not isinstance(rng, np.random.Generator | None):
            return self.distribution.draw(self.outputs(inputs, masks), rng)
        blocks = [slice(first, first + block) for first in range(0, len(inputs), block)]
        return np.concatenate(
            [self.draw_for(inputs[rows], rng, masks_at(masks, rows)) for rows in blocks]
        )

    def drawing(self) -> Callable[[Any, Noise | None, Bools | None], NDArray[Any]]:
        """Return a quick `draw` for a few rows, none of whose bits depend on the other rows."""
        own, shared = np.split(self.parameters, [self._n_own])
        evaluate: Callable[[Any], Floats] = self.function.at(own, row_by_row=True)
        draw = self.distribution.drawing(shared)
        read = self.encoder.states if isinstance(self.function, Lookup) else self.encoder.features
        return lambda seen, rng, masks: draw(masked(evaluate(read(seen)), masks), rng)

    def log_likelihood(self, observations: Any, actions: Any, *, masks: Any = None) -> Floats:
        """Return ln π(a|s) for each observation and its action, within any `masks`."""
        draws = self.distribution.to_draws(as_column("actions", actions))
        inputs = self.inputs(observations)
        return self.log_likelihood_for(inputs, draws, self._read(masks, inputs))

    def log_likelihood_for(
        self, inputs: NDArray[Any], draws: Any, masks: Bools | None = None
    ) -> Floats:
        """Like `log_likelihood`, given inputs and draws."""
        choices = self.distribution
        if masks is None and isinstance(self.function, Lookup) and isinstance(choices, Categorical):
            states, rows = distinct(inputs)
            return np.asarray(choices.log_probabilities(self.outputs(states))[rows, draws])
        return choices.log_likelihood(self.outputs(inputs, masks), draws)[0]

    def _logits(self, inputs: NDArray[Any]) -> Floats:
        return self.outputs(inputs)

    @cached_property
    def _n_own(self) -> int:
        return len(self.parameters) - self.distribution.n_shared

    @cached_property
    def _evaluate(self) -> Callable[[Any], Floats]:
        return self.function.at(self.parameters[: self._n_own])

    def _widened(self, outputs: Floats, parameters: Floats) -> Floats:
        """Return the function's outputs with the shared ones beside them."""
        if self._n_own == len(parameters):
            return outputs
        shared = parameters[None, self._n_own :].repeat(len(outputs), axis=0)
        return np.concatenate([outputs, shared], axis=1)

    def __getstate__(self) -> dict[str, Any]:
        return self.saved_fields()  # Without the cached closure, so it can go to another process.

    def __repr__(self) -> str:
        kind = type(self.distribution).__name__.lower()
        return f"ParametricPolicy({self.family}, {kind}, {len(self.parameters):,} parameters)"


def make_policy(
    observations: Any,
    actions: Any,
    family: str = "auto",
    *,
    hidden: Sequence[int] = HIDDEN,
    seed: Seed = None,
) -> ParametricPolicy:
    """Return an untrained policy: uniform over discrete actions, and wide over continuous ones.

    Args:
        observations: A Gymnasium space, or an `Encoder`.
        actions: A Gymnasium space, or a `Categorical` or `Gaussian`.
        family: "tabular", "linear" or "neural". "auto" is tabular if the observations are
            discrete and otherwise neural; or linear, with a warning, if JAX is not installed.
        hidden: The sizes of a network's hidden layers.
    """
    check_choice("policy", family, FAMILIES)
    encoder = observations if isinstance(observations, Encoder) else Encoder.for_space(observations)
    distribution = actions if isinstance(actions, Distribution) else distribution_for_space(actions)
    function = _function(family, encoder, distribution.n_outputs, hidden)
    own = function.initial(np.random.default_rng(seed))
    return ParametricPolicy(
        encoder, function, distribution, np.append(own, np.full(distribution.n_shared, -0.5))
    )


def _function(family: str, encoder: Encoder, n_outputs: int, hidden: Sequence[int]) -> Approximator:
    n_states = encoder.n_states
    if family == "tabular" or (family == "auto" and encoder.suits_table):
        if n_states is None:
            raise InputError(
                "A tabular policy needs discrete observations, and these hold real numbers. "
                "Choose the linear or the neural policy."
            )
        require_memory(64.0 * n_states * n_outputs, "This table", "Choose the neural policy.")
        return Lookup(n_states, n_outputs)
    if family == "auto" and not has_jax():
        warnings.warn(
            "Using a linear policy, which is too simple for many tasks. For a neural one: "
            'pip install "ulterior[neural]"',
            UlteriorWarning,
            stacklevel=2,
        )
        family = "linear"
    if family == "linear":
        return Linear(encoder.width, n_outputs)
    return MLP((encoder.width, *(check_count("hidden", size) for size in hidden), n_outputs))
