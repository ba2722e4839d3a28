"""What a route earns: features of the links that it enters and the turns that it makes."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.text import listing, spelling
from ulterior.core.types import Bools, Floats, Sparse
from ulterior.model.changes import EQUALS
from ulterior.model.expressions import (
    Column,
    Expression,
    Rows,
    parse,
    quoted,
    split_outside,
    take,
)
from ulterior.model.labels import label_key
from ulterior.model.recipe import Factor, FeatureRecipe, factors_of
from ulterior.routes.attributes import (
    LINK_SIZE,
    attribute_name,
    attributes_called,
    choices_in,
    needs_turns,
    network_rows,
)
from ulterior.routes.network import Network
from ulterior.routes.stretches import Stretches
from ulterior.routes.travellers import Travellers

Offsets: TypeAlias = Literal["link", "turn", "path"]
_Products: TypeAlias = list[tuple[None, list[Factor]]]

NEST = " [nest]"
_WORDS = re.compile(r"(?!.*\b(and|or|not|in)\b)\s*[^\W\d][\w ]*")


class FeatureMatrices(NamedTuple):
    """Sparse, with a column for each weight. `turns` is None if no feature needs it.

    The last columns, if there are `stretches`, are theirs, and are empty here.
    """

    links: Sparse
    turns: Sparse | None
    stretches: Stretches | None = None


@dataclass(frozen=True)
class RouteFeatures(FeatureRecipe):
    """A recipe for the features, which can be followed again when attributes change.

    Attributes:
        offsets: Whether each link, each turn or each of the `stretches` also has a weight of its
            own, after those.
        variables: The names in use that are not the network's own: those of the `Travellers`, those
            of a table by destination, and link_size.
        n_nests: How many of the last features earn nothing, and set each link's scale instead.
        reference, reference_weights: The model whose flows are the link sizes.
    """

    offsets: Offsets | None = None
    variables: tuple[str, ...] = ()
    n_nests: int = 0
    reference: "RouteFeatures | None" = None
    reference_weights: tuple[float, ...] = ()
    stretches: Stretches | None = None

    @classmethod
    def of(
        cls,
        network: Network,
        names: str | Sequence[str],
        offsets: Offsets | None = None,
        *,
        travellers: Travellers | None = None,
        nest: str | Sequence[str] = (),
        link_size_at: Mapping[str, float] | None = None,
    ) -> Self:
        """Return the features with these names: "length", "type=path", "log(length)*type".

        A text attribute gives a feature for each category but its commonest.
        """
        if offsets is not None:
            check_choice("offsets", offsets, ("link", "turn", "path"))
        others = _variable_names(network, travellers.names if travellers else ())
        products = _products(network, names, others)
        nests = [] if nest is None else _products(network, nest, others)
        if not products:
            raise InputError(f"Name at least one feature. {choices_in(network)}")
        rows = cache(partial(_example_rows, network, travellers, others))
        if travellers is not None:
            _remark_on_clashes(network, products, travellers.own)
            _check_numbers(network, (each for _, term in products for each in term), travellers)
        found = FeatureRecipe.found(products, lambda part: rows(*part.names))
        recipe = cls(
            **vars(found), offsets=offsets, variables=_variables(network, found.uses(), others)
        )
        if nests:
            scales = FeatureRecipe.found(nests, lambda part: rows(*part.names), found.categories)
            recipe = recipe._nested(network, scales)
        if link_size_at is None:
            return recipe
        reference, weights = cls.weighted(network, link_size_at, travellers)
        return recipe.with_reference(reference, weights)

    @classmethod
    def weighted(
        cls,
        network: Network,
        weights: Mapping[str, float],
        travellers: Travellers | None = None,
        link_size_at: Mapping[str, float] | None = None,
    ) -> tuple[Self, Floats]:
        """Return the features that have these weights, and the weights in their order."""
        if not hasattr(weights, "items"):
            raise InputError('Give weights by feature, as in {"length": -2}.')
        given = dict(sorted(weights.items(), key=lambda item: item[0].endswith(NEST)))
        names = [name for name in given if not name.endswith(NEST)]
        nest = [name.removesuffix(NEST) for name in given if name.endswith(NEST)]
        found = cls.of(network, names, travellers=travellers, nest=nest, link_size_at=link_size_at)
        values = as_floats("weights", list(given.values()))
        if len(found.terms) != len(values) or not np.isfinite(values).all():
            raise InputError("Give one finite weight for each feature, or for each name=category.")
        return found, values

    @property
    def rewarded(self) -> tuple[str, ...]:
        """The names of the features that a route earns: all but the nests'."""
        return self.names[: len(self.names) - self.n_nests]

    @property
    def varies(self) -> bool:
        """Whether it goes beyond the plain recursive logit, with one reward for every journey."""
        return bool(self.variables or self.n_nests)

    @property
    def differs(self) -> Bools:
        """Which features differ among journeys."""
        return np.array([any(map(self.variable, self.uses(at))) for at in range(len(self.terms))])

    @property
    def lacks_reference(self) -> bool:
        return LINK_SIZE in self.variables and self.reference is None

    def variable(self, name: str) -> str | None:
        """Return the one of `variables` that a name in an expression stands for, if any."""
        return spelling(name, self.variables)

    def with_reference(self, reference: "RouteFeatures", weights: Floats) -> Self:
        """Return it with the link sizes of this model."""
        if LINK_SIZE not in self.variables:
            raise InputError(f"Reference weights are for {LINK_SIZE}; add it to the features.")
        if LINK_SIZE in reference.variables:
            raise InputError(f"{LINK_SIZE} cannot be among its own reference weights.")
        variables = tuple(dict.fromkeys(self.variables + reference.variables))
        changes: Any = {"reference": reference, "reference_weights": tuple(weights.tolist())}
        return replace(self, variables=variables, **changes)

    def without_offsets(self) -> Self:
        return replace(self, offsets=None, stretches=None)

    def simplified(self) -> Self:
        """Return it without link size, nests or offsets. That may leave no feature."""
        used = [{*map(self.variable, self.uses(at))} for at in range(len(self.rewarded))]
        kept = [at for at, names in enumerate(used) if LINK_SIZE not in names]
        variables = tuple(name for name in self.variables if any(name in used[at] for at in kept))
        return type(self)(**vars(self.only(kept)), variables=variables)

    def with_some_feature(self) -> Self:
        """Return it to serve as link size's reference, unless it is empty."""
        if not self.terms:
            raise InputError(
                f"{LINK_SIZE} is the flow under the other features, and there are none. Add some, "
                "or give its reference weights: --link-size-at (link_size_at= in Python)."
            )
        return self

    def require_plain(self, job: str, remedy: str) -> None:
        if self.varies:
            what = "nests" if self.n_nests else listing(self.variables)
            raise InputError(
                f"{job} needs one reward for every journey, and so cannot use {what}. {remedy}"
            )

    def check(self, travellers: Travellers) -> None:
        """Raise if their text would be misread, as "Peak" is by a feature that seeks "peak"."""
        network, sought = travellers.network, dict[str, list[str]]()
        factors = [each for term in self.terms for each in term]
        _check_numbers(network, factors, travellers)
        for text, category in factors:
            for column, wanted in [(parse(text), category), *parse(text).matches()]:
                if column.kind == "name" and isinstance(wanted, str):
                    sought.setdefault(column.value, []).append(wanted)
        for name, texts in sought.items():
            if self.variable(name) and not self.is_paired(network, name):
                travellers.check_spelled_as(name, texts)

    def users(self, network: Network, attribute: str) -> list[str]:
        """Return the features that depend on an attribute."""

        def depends(name: str) -> bool:
            if (variable := self.variable(name)) is None:
                return attribute_name(network, name) == attribute
            if variable == LINK_SIZE and self.reference is not None:
                return bool(self.reference.users(network, attribute))
            return variable in (f"origin_{attribute}", f"destination_{attribute}")

        return [name for at, name in enumerate(self.names) if any(map(depends, self.uses(at)))]

    def is_paired(self, network: Network, name: str) -> bool:
        """Return whether a name has a value for each link and journey."""
        return self.variable(name) in _variable_names(network, ())

    def is_of_turns(self, network: Network, names: Sequence[str]) -> bool:
        return needs_turns(network, [name for name in names if not self.variable(name)])

    def part(self, network: Network, of: Literal["network", "traveller", "joint"]) -> FeatureRecipe:
        """Return each feature's factors of one kind. Their product is the feature."""
        if not self.variables and of == "network":
            return self

        def kind(text: str) -> str:
            names = parse(text).names
            if not any(map(self.variable, names)):
                return "network"
            own = all(self.variable(n) and not self.is_paired(network, n) for n in names)
            return "traveller" if own else "joint"

        def split(text: str, category: str | None) -> list[Factor]:
            if category is not None or kind(text) != "joint":
                return [(text, category)]
            return [(factor.text, None) for factor in factors_of(parse(text))]

        parts = ([each for factor in term for each in split(*factor)] for term in self.terms)
        terms = tuple(tuple(each for each in term if kind(each[0]) == of) for term in parts)
        return FeatureRecipe(self.names, terms, self.categories)

    def nest_attributes(self, network: Network) -> Sparse:
        """Return each link's, with a column for each named weight."""
        nests, rows = range(len(self.rewarded), len(self.names)), network_rows(network, False)
        blocks = [sparse.csc_array((rows.count, nests.start)), self.only(nests).matrix(rows)]
        return sparse.hstack([*map(sparse.csc_array, blocks)], format="csr")

    def matrices(self, network: Network) -> FeatureMatrices:
        """Return every link's and every turn's features, apart from what differs among journeys."""
        recipe, n_rewarded = self.part(network, "network"), len(self.rewarded)
        by_turn: list[bool | None] = [
            self.is_of_turns(network, self.uses(at)) for at in range(n_rewarded)
        ]
        by_turn += [None] * self.n_nests

        def matrix(of_turns: bool) -> Sparse:
            rows = network_rows(network, of_turns)
            own = recipe.columns(rows, [at for at, kind in enumerate(by_turn) if kind == of_turns])
            blocks = [
                sparse.csc_array(next(own)[:, None] if kind == of_turns else (rows.count, 1))
                for kind in by_turn
            ]
            if self.offsets == ("turn" if of_turns else "link"):
                blocks.append(sparse.eye_array(rows.count, format="csc"))
            elif self.offsets == "path":
                blocks.append(sparse.csc_array((rows.count, len(self.stretches or ()))))
            elif self.offsets is not None:
                blocks.append(
                    sparse.csc_array((rows.count, network_rows(network, not of_turns).count))
                )
            return sparse.hstack(blocks, format="csc").tocsr()

        # A scale belongs to a link, so the nested model's states are links too.
        has_turns = any(by_turn) or self.offsets in ("turn", "path") or self.n_nests
        return FeatureMatrices(matrix(False), matrix(True) if has_turns else None, self.stretches)

    def _nested(self, network: Network, scales: FeatureRecipe) -> Self:
        for name in scales.uses():
            if not attributes_called(network, name) or needs_turns(network, [name]):
                raise InputError(f"A nest's scale is a link's, so it cannot depend on {name}.")
        return replace(
            self,
            names=self.names + tuple(name + NEST for name in scales.names),
            terms=self.terms + scales.terms,
            categories=scales.categories,
            n_nests=len(scales.names),
        )


def columns_used(network: Network, names: Sequence[str], available: Sequence[str]) -> list[str]:
    """Return those of the trips' `available` columns that these features use."""
    others = _variable_names(
        network, [*available, *Travellers.anywhere(network, ("link", "link")).names]
    )
    products = _products(network, names, others)
    _remark_on_clashes(network, products, available)
    used = _variables(network, [name for _, term in products for name in _names_in(term)], others)
    return [name for name in used if name in available and name not in _variable_names(network, ())]


def _names_in(term: Sequence[Factor]) -> list[str]:
    return list(dict.fromkeys(name for text, _ in term for name in parse(text).names))


def _remark_on_clashes(network: Network, products: _Products, columns: Sequence[str]) -> None:
    """A feature that joins only the network's names may have been meant to use one of `columns`."""
    paired = _variable_names(network, ())
    for _, term in products:
        names = _names_in(term)
        if len(names) > 1 and not {*_variables(network, names, (*paired, *columns))} - {*paired}:
            for name in filter(None, (spelling(name, columns) for name in names)):
                said = f"The network and the trips both have {name!r}. Features use the network's."
                warnings.warn(
                    f"{said} To use the trips', rename it.", UlteriorWarning, stacklevel=1
                )


def _check_numbers(network: Network, factors: Iterable[Factor], travellers: Travellers) -> None:
    whole = (parse(text) for text, category in factors if category is None)
    names = [name for expression in whole for name in _as_numbers(expression)]
    for name in _variables(network, names, travellers.own):
        travellers.check_numbers(name)


def _as_numbers(expression: Expression) -> Iterator[str]:
    """Yield the names that stand where a number could."""
    if expression.kind == "name":
        yield expression.value
    elif expression.kind != "comparison" and expression.value != "category":
        for part in expression.parts:
            yield from _as_numbers(part)


def _products(network: Network, names: str | Sequence[str], others: Sequence[str]) -> _Products:
    names = split_outside(names) if isinstance(names, str) else names
    return [(None, _factors(network, name.strip(), others)) for name in names if name.strip()]


def _factors(network: Network, text: str, others: Sequence[str]) -> list[Factor]:
    """Return a feature's factors. In a plain product, names and `a=b` need no quotes."""
    factors: list[Factor] = []
    for part in (
        [text] if attributes_called(network, text) else split_outside(text, r"(?<!\*)\*(?!\*)")
    ):
        name, *category = (
            [part] if attributes_called(network, part) else split_outside(part, EQUALS)
        )
        if variables := _variables(
            network, [name.strip()], [] if name.strip()[:1] == "-" else others
        ):
            name = quoted(variables[0])
        elif attributes_called(network, name) or _WORDS.fullmatch(name):
            name = quoted(attribute_name(network, name.strip(), others))
        elif parse(name).kind in ("or", "and", "comparison", "sum") or parse(name).value == "not":
            return [(text, None)]
        if category and not "=".join(category).strip():
            raise InputError(f"In {text!r}, no category follows the =. Give one, or drop the =.")
        factors.append((name.strip(), label_key("=".join(category)) or None))
    return factors


def _variable_names(network: Network, of_travellers: Sequence[str]) -> tuple[str, ...]:
    table = network.by_destination
    return (*(table.attributes if table else ()), LINK_SIZE, *of_travellers)


def _variables(network: Network, names: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    """Return those of `others` that the names stand for. The network's attributes come first."""
    found = (spelling(name, others) for name in names if not attributes_called(network, name))
    return tuple(dict.fromkeys(filter(None, found)))


def _example_rows(
    network: Network, travellers: Travellers | None, others: Sequence[str], *names: str
) -> Rows:
    """Return rows on which these names take all their values, to find their categories."""
    variables = {name: each for name in names for each in _variables(network, [name], others)}
    theirs = [attribute_name(network, name, others) for name in names if name not in variables]
    own = network_rows(network, needs_turns(network, theirs))
    if not variables:
        return own
    paired, people = (
        _variable_names(network, ()),
        travellers and travellers.rows(np.arange(len(travellers))),
    )
    is_theirs = len(variables) == len(names) and not {*variables.values()} & {*paired}
    if people and is_theirs:
        return people
    count = max(own.count, people.count if people else 0)

    def column(name: str) -> Column:
        if variables.get(name) in paired:
            return np.zeros(count)
        rows = people if people and name in variables else own
        return take(rows.column(name), np.arange(count) % rows.count)

    return Rows(count, column, lambda row: own.place(row % own.count))
