"""A reward r = w·φ(s, a, s') that holds in any simulator with the same observations."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self, cast

import numpy as np
from scipy.spatial import KDTree

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.frames import columns_of, is_frame
from ulterior.core.text import counted, listing, number, suggestion
from ulterior.core.types import Floats
from ulterior.imitate.sampled.trajectories import Trajectories
from ulterior.learn.adam import Adam
from ulterior.learn.episodes import Episodes, OfSteps, UserFunction, WholeReward
from ulterior.model.expressions import Column, Rows, expressions_in, quoted
from ulterior.model.policies.approximators import MLP
from ulterior.model.policies.encoding import Encoder, as_batch
from ulterior.model.recipe import FeatureRecipe

_MOST_DEFAULT_FEATURES = 4096
_NETWORK_WIDTH = 32
_NETWORK_RATE = 0.02
_GIVE_AGAIN = "Give it again: to a fit as features=, or to a reward by with_features."
_FURTHEST_AIM = 2.0  # In z. A peak beyond it is reported as a direction.
_LEAST_DEVIATION = 0.1  # As a share of an aimless policy's distance from the expert.


class StepFeatures(Protocol):
    """φ, as a function of arrays with a row for each step. The actions may be None."""

    @property
    def names(self) -> tuple[str, ...]: ...

    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Floats: ...


@dataclass(frozen=True, eq=False)
class ExpertUnits(Saveable):
    """The default features, of the next observation alone, so that they suit other actions.

    Each number x gives z = 2 asinh((x − mean) / 3 deviations), by the expert's mean and deviation,
    and also z². The asinh keeps states far from the expert's from swamping the rest. Each label
    gives an indicator.
    """

    names: tuple[str, ...]
    encoder: Encoder

    @classmethod
    def of(
        cls, expert: Trajectories, aimless: Episodes, encoder: Encoder, names: Sequence[str]
    ) -> Self:
        numbers, labels = [], []
        for name, part, _ in _variables(encoder, names):
            if part.labels is None:
                numbers.append(name)
            else:
                labels += [f"{name}={label}" for label in part.labels]
        named = *numbers, *labels, *(f"{name}**2" for name in numbers)
        shown, other = (encoder.having_seen(each.next_observations) for each in (expert, aimless))
        # A number that the expert holds still has only rounding for a deviation.
        least = _LEAST_DEVIATION**2 * (other.variance + (other.mean - shown.mean) ** 2)
        return cls(named, replace(shown, variance=np.maximum(shown.variance, least)))

    def encoded(self, observations: Any) -> Floats:
        """Return each z, and then the indicators."""
        plain, n_numbers = self.encoder.features(observations), self.encoder.n_numbers
        return np.hstack([2 * np.arcsinh(plain[:, :n_numbers] / 3), plain[:, n_numbers:]])

    def text(self, at: int, z: float) -> str:
        """Return the x that gives this z, to about a tenth of the expert's deviation."""
        mean, deviation = np.asarray(self.encoder.mean)[at], self.encoder.scale[at]
        digits = 1 - int(np.floor(np.log10(deviation)))
        return number(round(float(mean + 3 * deviation * np.sinh(z / 2)), digits) + 0.0, 6)

    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Floats:
        encoded = self.encoded(next_observations)
        return np.hstack([encoded, encoded[:, : self.encoder.n_numbers] ** 2])


@dataclass(frozen=True, eq=False)
class Endings(Saveable):
    """Where the expert's episodes end. It tells a goal from a pit, as their one step could not."""

    units: ExpertUnits
    shown: Floats

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.shown)

    def unlikeness(self, last_observations: Any) -> Floats:
        """Return ln(1 + d²), where d is the distance to the nearest, in the expert's units."""
        distances, _ = self._tree.query(self.units.encoded(last_observations))
        return np.asarray(np.log1p(distances**2))


@dataclass(frozen=True, eq=False)
class NetworkFeatures(Saveable):
    """The default features, and beside them the last hidden layer of a network that reads them."""

    inputs: ExpertUnits
    network: MLP
    parameters: Floats
    adam: Adam

    @classmethod
    def untrained(cls, inputs: ExpertUnits, rng: np.random.Generator) -> Self:
        sizes = inputs.encoder.width, _NETWORK_WIDTH, _NETWORK_WIDTH
        parameters = MLP((*sizes, 1)).initial(rng)[: -(_NETWORK_WIDTH + 1)]  # w is the last layer.
        return cls(inputs, MLP(sizes), parameters, Adam())

    @property
    def names(self) -> tuple[str, ...]:
        return *self.inputs.names, *(f"unit {at + 1}" for at in range(_NETWORK_WIDTH))

    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Floats:
        fixed = self.inputs(observations, actions, next_observations)
        units = self.network.at(self.parameters)(fixed[:, : self.network.sizes[0]])
        return np.hstack([fixed, np.tanh(units)])

    def ascended(self, features: Floats, shares: Floats, weights: Floats) -> Self:
        """Return this after a step of Adam up Σ share × w·φ, over the rows of `features`."""
        units, inputs = features[:, -_NETWORK_WIDTH:], features[:, : self.network.sizes[0]]
        last_layer = weights[-_NETWORK_WIDTH:] / (np.linalg.norm(weights) or 1)
        pull = self.network.jacobian(self.parameters, inputs).pull
        change, adam = self.adam.following(pull(shares[:, None] * (1 - units**2) * last_layer))
        # The rate falls so that the weights, which are averaged, keep their meaning.
        moved = self.parameters + _NETWORK_RATE / adam.count**0.5 * change
        return replace(self, parameters=moved, adam=adam)


@dataclass(frozen=True, eq=False)
class ExpressionFeatures(Saveable):
    """The user's expressions, in the names of the observation, `next_` each, and `action`."""

    recipe: FeatureRecipe
    encoder: Encoder
    variables: tuple[str, ...]

    @classmethod
    def found(
        cls,
        given: Any,
        expert: Trajectories,
        aimless: Episodes,
        encoder: Encoder,
        names: Sequence[str],
    ) -> Self:
        texts: Iterable[tuple[str | None, Any]] = (
            given.items() if isinstance(given, Mapping) else [(None, text) for text in given]
        )
        products = [(name, [(text, None)]) for name, text in texts]
        if not products or not all(isinstance(text, str) for _, [(text, _)] in products):
            raise InputError(
                'Give features as expressions, such as {"effort": "action**2"}; as one function of '
                'observations, actions and next observations; or as "neural".'
            )
        both = zip(expert.transitions, aimless.transitions, strict=True)
        rows = _rows(encoder, names, *(a if a is None else np.concatenate([a, b]) for a, b in both))
        # A policy may meet new categories. So each known one has a feature, and the new have none.
        known = FeatureRecipe.found(products, lambda _: rows).categories
        recipe = FeatureRecipe.found(products, lambda _: rows, {k: ("", *known[k]) for k in known})
        return cls(replace(recipe, categories={}), encoder, tuple(names))

    @property
    def names(self) -> tuple[str, ...]:
        return self.recipe.names

    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Floats:
        rows = _rows(self.encoder, self.variables, observations, actions, next_observations)
        return self.recipe.matrix(rows)


@dataclass(frozen=True, eq=False)
class FunctionFeatures(Saveable):
    """The user's function, which returns {name: column}, or an array with a column for each."""

    names: tuple[str, ...]
    function: UserFunction

    @classmethod
    def found(cls, function: OfSteps, expert: Trajectories) -> Self:
        held = UserFunction(_GIVE_AGAIN, function)
        if not (names := tuple(_named_columns(held(*expert.transitions)))):
            raise InputError("The function gives no features. Return {name: column}.")
        return cls(names, held)

    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Floats:
        columns = _named_columns(self.function(observations, actions, next_observations))
        if set(columns) != set(self.names):
            raise InputError(
                f"The function gives the features {listing(columns)}, not {listing(self.names)}."
            )
        for name, column in columns.items():
            if column.size != len(observations) or not np.isfinite(column).all():
                raise InputError(
                    f"For {counted(len(observations), 'step')}, the feature {name!r} has shape "
                    f"{column.shape} and begins {column.ravel()[:3]}. It takes arrays with a row "
                    "for each step, and must give a finite number for each."
                )
        return np.column_stack([columns[name].ravel() for name in self.names])


def _named_columns(given: Any) -> dict[str, Floats]:
    if isinstance(given, Mapping) or is_frame(given):
        return {str(name): as_floats(str(name), column) for name, column in columns_of(given)}
    table = np.atleast_1d(as_floats("features", given))
    return {f"x{at}": column for at, column in enumerate(table.reshape(len(table), -1).T)}


def check_size(given: Any, encoder: Encoder) -> None:
    """Refuse the default features of an image or of very many states: each step holds them all."""
    count = encoder.width + encoder.n_numbers
    if count > _MOST_DEFAULT_FEATURES and (given is None or _is_neural(given)):
        raise InputError(
            f"These observations would have {count:,} default features, and the limit is "
            f"{_MOST_DEFAULT_FEATURES:,}. Give features of your own, or wrap the environment so "
            "that it shows fewer numbers."
        )


def _is_neural(given: Any) -> bool:
    return isinstance(given, str) and given == "neural"


def features_for(
    given: Any,
    expert: Trajectories,
    aimless: Episodes,
    encoder: Encoder,
    names: Sequence[str],
    rng: np.random.Generator,
) -> StepFeatures:
    """Return the features that `sampled_irl` was asked for."""
    if given is None:
        return ExpertUnits.of(expert, aimless, encoder, names)
    if _is_neural(given):
        return NetworkFeatures.untrained(ExpertUnits.of(expert, aimless, encoder, names), rng)
    if callable(given):
        return FunctionFeatures.found(given, expert)
    if isinstance(given, str):
        given = expressions_in(given)
    listed = given if isinstance(given, Iterable) else [given]
    return ExpressionFeatures.found(listed, expert, aimless, encoder, names)


def default_units(features: StepFeatures) -> ExpertUnits | None:
    """Return the default features among `features`, unless they are the user's own."""
    inputs = features.inputs if isinstance(features, NetworkFeatures) else features
    return inputs if isinstance(inputs, ExpertUnits) else None


def aims_of(features: StepFeatures, pulls: Floats) -> dict[str, float]:
    """Return what standardised weights ask for, in words, and how strongly.

    A default feature and its square are read together, in the observation's own units.
    """
    units = default_units(features)
    names, n_numbers = (units or features).names, units.encoder.n_numbers if units else 0
    n_plain, aims = len(names) - n_numbers, {}
    for at, (name, slope) in enumerate(zip(names[:n_plain], pulls, strict=False)):
        bend = pulls[n_plain + at] if at < n_numbers else 0.0
        aim = f"{'high' if slope > 0 else 'low'} {name}"
        if units and abs(slope) < 2 * _FURTHEST_AIM * abs(bend):
            aim = f"{name} {'near' if bend < 0 else 'far from'} {units.text(at, -slope / 2 / bend)}"
        aims[aim] = float(np.hypot(slope, bend))
    return aims


def _variables(encoder: Encoder, names: Sequence[str]) -> list[tuple[str, Any, int]]:
    """Return the name, part and position there of each number or label in an observation."""
    places = [(part, at) for part in encoder.parts for at in range(int(np.prod(part.shape)))]
    if not names:
        names = ["_".join(map(str, [*part.path, *[at] * bool(part.shape)])) for part, at in places]
        names = ["x" + name if name[:1].isdigit() else name or "state" for name in names]
    if not len(names) == len(set(names)) == len(places):
        raise InputError(
            f"An observation has {counted(len(places), 'number')}. Give each a name of its own, "
            f"in place of {listing(map(repr, names), 12)}."
        )
    return [(name, *place) for name, place in zip(names, places, strict=True)]


def _rows(encoder: Encoder, names: Sequence[str], seen: Any, taken: Any, following: Any) -> Rows:
    sources: dict[str, tuple[Any, ...]] = {}
    for prefix, batch in (("next_", following), ("", seen)):
        sources |= {prefix + name: (batch, *place) for name, *place in _variables(encoder, names)}
    actions = {}
    if taken is not None:
        table = as_floats("actions", taken).reshape(len(seen), -1)
        actions = {f"action_{at}": column for at, column in enumerate(table.T)}
        actions |= {"action": table[:, 0]} if table.shape[1] == 1 else {}

    def column(name: str) -> Column:
        if name in sources and name in actions:
            raise InputError(f"{name!r} is the action, so give the observation another name.")
        if name in sources:
            batch, part, at = sources[name]
            return np.asarray(part.numbers(batch)[:, at])
        if name in actions:
            return np.asarray(actions[name])
        if name.startswith("action") and taken is None:
            raise InputError(f"A feature uses {name}, but the demonstrations have no actions.")
        known = [*(name for name, *_ in _variables(encoder, names)), *actions]
        raise InputError(
            f"A feature uses {name!r}.{suggestion(name, [*sources, *actions])} Choose from "
            f"{listing(map(quoted, known), 12)}; or next_ and an observation's name."
        )

    return Rows(len(seen), column, lambda row: f"at the observation {seen[row]}")


@dataclass(frozen=True, eq=False, repr=False)
class LearnedReward(Exportable, WholeReward):
    """r(s, a, s') = `weights` · φ(s, a, s') + `constant`, for `train(env, reward=)`.

    Call it with arrays of observations, actions and next observations, a row for each step.

    Attributes:
        constant: Earned at each step, and so no longer once an episode has ended.
        discount: That under which it explains the expert, with an entropy weight of 1.
        ending_weight: An episode that ends earns this times its unlikeness to the expert's
            `endings`. Only the default and neural features have these.
    """

    features: StepFeatures
    weights: Floats
    constant: float
    discount: float
    endings: Endings | None = None
    ending_weight: float = 0.0

    @property
    def names(self) -> tuple[str, ...]:
        return self.features.names

    @property
    def training_settings(self) -> dict[str, Any]:
        return {"discount": self.discount, "entropy": 1.0}

    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Floats:
        taken = None if actions is None else as_batch(actions)
        features = self.features(as_batch(observations), taken, as_batch(next_observations))
        return features @ self.weights + self.constant

    def at_endings(self, last_observations: Any) -> Floats:
        if self.endings is None:
            return np.zeros(len(last_observations))
        return self.ending_weight * self.endings.unlikeness(last_observations)

    def check_space(self, observation_space: Any) -> None:
        if isinstance(reader := default_units(self.features) or self.features, FunctionFeatures):
            return
        own = _layout(cast(ExpertUnits | ExpressionFeatures, reader).encoder)
        if own != (given := _layout(Encoder.for_space(observation_space))):
            raise InputError(
                f"The reward is for observations of {listing(own)}, and this environment's have "
                f"{listing(given)}. Wrap it so that they are the same."
            )

    def with_features(self, function: OfSteps) -> Self:
        """Return a loaded reward with the function that its features came from."""
        if not isinstance(self.features, FunctionFeatures):
            raise InputError("This reward keeps its own features, so give it no function.")
        features = replace(self.features, function=UserFunction(_GIVE_AGAIN, function))
        return replace(self, features=features)

    def table(self) -> Columns:
        return {"feature": self.names, "weight": self.weights}

    def title(self) -> str:
        return "A learned reward"

    def facts(self) -> dict[str, str]:
        facts = {"Constant": number(self.constant, 4), "Discount": number(self.discount)}
        unlike = {"Ending unlike the expert": number(self.ending_weight, 4)}
        return facts | (unlike if self.ending_weight else {})


def _layout(encoder: Encoder) -> list[str]:
    return [
        (f"shape {part.shape}" if part.labels is None else counted(len(part.labels), "state"))
        + (f" under {list(part.path)}" if part.path else "")
        for part in encoder.parts
    ]
