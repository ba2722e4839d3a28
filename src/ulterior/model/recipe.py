"""Features as expressions, with the categories that were found, to be followed on any rows."""

import itertools
import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.text import counted, listing, suggestion
from ulterior.core.types import Bools, Floats
from ulterior.model.expressions import Column, Expression, Rows, as_number, blanks, is_text, parse
from ulterior.model.labels import BLANK, LabelColumn, Labels, label_key

Factor: TypeAlias = tuple[str, str | None]
"""An expression, and None for its value or a category for whether it is that one."""

BLANK_CATEGORY = "(blank)"
_MOST_CATEGORIES = 200


@dataclass(frozen=True)
class FeatureRecipe(Saveable):
    """Named features as expressions, which can be followed again on new rows.

    Attributes:
        terms: Each feature, as a product of factors.
        categories: For each expression that gave a feature for each category, all that were
            found. The first is the commonest, which has no feature.
    """

    names: tuple[str, ...]
    terms: tuple[tuple[Factor, ...], ...]
    categories: dict[str, tuple[str, ...]]

    @classmethod
    def found(
        cls,
        features: Sequence[tuple[str | None, Sequence[Factor]]],
        rows_for: Callable[[Expression], Rows],
        known: Mapping[str, tuple[str, ...]] | None = None,
    ) -> Self:
        """Return the recipe for products, in which text or `category(x)` gives several features.

        Args:
            features: Each one's name and factors. With no name, its factors name it.
            rows_for: Gives the rows among which to find an expression's categories.
            known: The categories of any expressions for which they are settled.
        """
        named: list[tuple[str, tuple[Factor, ...]]] = []
        categories = dict(known or {})
        for name, factors in features:
            options = [
                each for factor in factors for each in _options(factor, rows_for, categories)
            ]
            if (size := math.prod(map(len, options))) > _MOST_CATEGORIES**2:
                raise InputError(
                    f"{name or _spelled(factors)} would give {size:,} features, and the most is "
                    f"{_MOST_CATEGORIES**2:,}. Multiply fewer categories."
                )
            named += [(_name_of(name, term), term) for term in itertools.product(*options)]
        names, terms = zip(*dict.fromkeys(named), strict=True)
        return cls(names, terms, categories)

    def uses(self, feature: int | None = None) -> list[str]:
        """Return the columns that one feature uses, or that any does."""
        terms = self.terms if feature is None else [self.terms[feature]]
        return [*{name: 0 for term in terms for text, _ in term for name in parse(text).names}]

    def columns(self, rows: Rows, features: Sequence[int] | None = None) -> Iterator[Floats]:
        """Yield each feature's value on these rows; or only some features'."""
        with_blanks = {text for term in self.terms for text, of in term if of == BLANK_CATEGORY}

        @cache
        def categorical(text: str) -> Column:
            values = parse(text).values(rows)
            if text in self.categories:
                _check_known(text, _as_labels(values), self.categories[text], rows)
            elif text not in with_blanks and blanks(values).any():
                raise parse(text).fault(rows, blanks(values))
            return values

        for term in (self if features is None else self.only(features)).terms:
            product = np.ones(rows.count)
            for text, of in term:
                product *= (
                    parse(text).numbers(rows) if of is None else _is(text, categorical(text), of)
                )
            yield product

    def matrix(self, rows: Rows) -> Floats:
        """Return a column for each feature."""
        job = f"A table of {len(self.names):,} features for {counted(rows.count, 'row')}"
        require_memory(16 * rows.count * len(self.names), job, "Use fewer categories.")
        return np.column_stack(list(self.columns(rows)))

    def only(self, features: Sequence[int]) -> "FeatureRecipe":
        """Return the recipe for just these features."""
        names = tuple(self.names[at] for at in features)
        return FeatureRecipe(names, tuple(self.terms[at] for at in features), self.categories)

    def remarks(self) -> list[str]:
        """Return what a reader of the weights needs to know."""
        return [
            f"The weights of {_shown(text)} are relative to its commonest category, {of[0]!r}."
            for text, of in self.categories.items()
        ]


def check_texts(expression: Expression, rows: Rows) -> None:
    """Raise if a column is compared with text that it never holds, as a slip would be."""
    for column, text in expression.matches():
        if isinstance(text, str) and text:
            _check_category(column.text, column.values(rows), text, rows)


def _options(
    factor: Factor, rows_for: Callable[[Expression], Rows], categories: dict[str, tuple[str, ...]]
) -> Iterator[list[Factor]]:
    """Yield the choices for each part of a product, and add what it finds to `categories`."""
    whole = parse(factor[0])
    if factor[1] is not None:
        _check_category(whole.text, whole.values(rows := rows_for(whole)), factor[1], rows)
        yield [factor]
        return
    check_texts(whole, rows_for(whole))
    parts = [(part, _categorical(part, rows_for(part))) for part in factors_of(whole)]
    for part, inner in parts if any(inner for _, inner in parts) else [(whole, None)]:
        if inner is None:
            yield [(part.text, None)]
        else:
            if inner.text not in categories:
                categories[inner.text] = _categories(inner, rows_for(inner))
            yield [(inner.text, category) for category in categories[inner.text][1:]]


def factors_of(whole: Expression) -> Iterator[Expression]:
    """Yield expressions whose product is the whole."""
    if whole.kind == "product":
        for operator, part in zip(("*", *whole.value), whole.parts, strict=True):
            yield from factors_of(part) if operator == "*" else [parse(f"(1/{part.text})")]
    elif whole.kind == "unary" and whole.value == "-":
        yield from [parse("(-1)"), *factors_of(whole.parts[0])]
    elif whole.kind == "()" and whole.parts[0].kind in ("product", "name", "call", "()"):
        yield from factors_of(whole.parts[0])
    else:
        yield whole


def _categorical(part: Expression, rows: Rows) -> Expression | None:
    """Return the expression whose categories a factor stands for, if it is not a number."""
    if part.kind == "call" and part.value == "category":
        inner = part.parts[0]
        return inner if inner.kind in ("name", "call", "()") else parse(f"({inner.text})")
    values = part.values(rows) if part.kind == "name" else None
    is_words = isinstance(values, LabelColumn) and values.labels.values.dtype.kind == "U"
    return part if is_words else None


def _categories(expression: Expression, rows: Rows) -> tuple[str, ...]:
    name, column = _shown(expression.text), _as_labels(expression.values(rows))
    if expression.kind != "name" and blanks(column).any():
        raise expression.fault(rows, blanks(column))
    check_spellings(name, column, rows)
    codes = np.where(_is(name, column, BLANK_CATEGORY), 0, column.codes + 1)
    counts = np.bincount(codes, minlength=1)
    found = _category_names(column)[np.flatnonzero(counts)].tolist()
    if not 1 < len(found) <= _MOST_CATEGORIES:
        raise InputError(
            f"{name} has {counted(len(found), 'different value')}, and categories must number from "
            f"2 to {_MOST_CATEGORIES}. Name those that matter: {expression.text} == {found[-1]!r}."
        )
    sizes = counts if rows.weights is None else np.bincount(codes, rows.weights)
    return found.pop(sizes[counts > 0].argmax()), *found


def _as_labels(values: Column) -> LabelColumn:
    if isinstance(values, LabelColumn):
        return values
    found, codes = np.unique(values + 0.0, return_inverse=True)
    return LabelColumn(np.where(np.isnan(values), BLANK, codes), Labels(len(found), found))


def _category_names(column: LabelColumn) -> Any:
    """Return the name of each code + 1."""
    labels = column.labels.values
    texts = labels.astype(str)
    if labels.dtype.kind == "f":
        texts = np.where(
            np.strings.endswith(texts, ".0"), np.strings.rpartition(texts, ".")[0], texts
        )
    return np.append(BLANK_CATEGORY, texts)


def _is(name: str, values: Column, category: str) -> Bools:
    """Return which rows are of a category. A spreadsheet's own "(blank)" counts as a blank."""
    if not isinstance(values, LabelColumn):
        return blanks(values) if category == BLANK_CATEGORY else values == as_number(name, category)
    matches = (names := _category_names(values)) == category
    if is_text(values) and not matches.any():
        matches = np.array([*map(label_key, names.tolist())]) == label_key(category)
    return np.asarray(matches[values.codes + 1])


def _check_known(name: str, column: LabelColumn, known: Sequence[str], rows: Rows) -> None:
    names = _category_names(column)
    if (new := ~np.isin(names, known)[column.codes + 1]).any():
        category = str(names[column.codes[new.argmax()] + 1])
        raise InputError(
            f"{name} is {category!r} {rows.place(new.argmax())}, a category that was not among "
            f"those fitted, so it has no weight.{suggestion(category, known)} Use one of "
            f"{listing(map(repr, known), 8)}, or fit again with it."
        )


def _check_category(name: str, values: Column, category: str, rows: Rows) -> None:
    column = _as_labels(values)
    check_spellings(name, column, rows, category)
    if not _is(name, values, category).any():
        hint = suggestion(category, _category_names(column)[1:1000].tolist())
        raise InputError(f"{name} is never {category!r}.{hint}")


def check_spellings(name: str, column: LabelColumn, rows: Rows, wanted: str = "") -> None:
    """Raise if a category, or the one that is wanted, is written in two ways."""
    seen: dict[str, int] = {}
    for code, text in enumerate(column.labels if is_text(column) else ()):
        other = seen.setdefault(key := _plain(text), code)
        if other != code and (not wanted or key == _plain(wanted)):
            raise InputError(
                f"{name} is {column.labels[other]!a} {rows.places(column.codes == other)}, but "
                f"{text!a} {rows.places(column.codes == code)}. Spell them alike; or if they are "
                "two categories, rename one."
            )


def check_spelled_as(name: str, column: LabelColumn, fitted: Labels, rows: Rows) -> None:
    """Raise if new rows write a category in another way than those that were fitted."""
    if len(new := np.flatnonzero(fitted.find(column.labels.values) < 0)):
        known = {_plain(str(text)): text for text in fitted}
        for code in new:
            if (meant := known.get(_plain(text := str(column.labels[code])))) is not None:
                raise InputError(
                    f"{name} is {text!a} {rows.places(column.codes == code)}, but the fit has "
                    f"{meant!a}. Spell them alike; or if they are two categories, rename one."
                )


def _plain(text: str) -> str:
    """Single letters are codes, in which case may matter."""
    words = unicodedata.normalize("NFKC", text).casefold().rstrip(".").split()
    return label_key(" ".join(words)) if len(text) > 1 else text


def _shown(text: str) -> str:
    return str(parse(text).value) if parse(text).kind == "name" else text


def _spelled(term: Sequence[Factor]) -> str:
    return "*".join(_shown(text) + f"={of}" * (of is not None) for text, of in term)


def _name_of(name: str | None, term: Sequence[Factor]) -> str:
    """Return "road=main" for a category that is called road, or "cost*road=main" for a product."""
    chosen = [factor for factor in term if factor[1] is not None]
    if name is None or not chosen:
        return name or _spelled(term)
    return f"{name}={chosen[0][1]}" if len(term) == 1 else f"{name}*{_spelled(chosen)}"
