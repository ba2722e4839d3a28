"""The small language of model files and features. It is parsed and checked, never run as code.

It has column names (in back-quotes if they are not plain words), numbers, quoted text,
`+ - * / **`, comparisons, `and or not`, `in (…)`, and `log exp sqrt abs min max category`, with
Python's precedence. True is 1. A blank makes the result blank, unless `and` or `or` is settled
without it, as in SQL; `x == ""` asks whether x is blank.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing, suggestion
from ulterior.core.types import Bools, Floats
from ulterior.model.labels import BLANK, LabelColumn, label_key

Column: TypeAlias = Floats | LabelColumn
"""Numbers, with NaN for a blank; or labels, which count as numbers if they all are."""

MOST_CHARACTERS, MOST_DEPTH = 4000, 30
LARGEST = 1e100
"""Hessians and variances hold sums of squares, which must stay finite."""

_EXACT = 2**53  # Below this, a float holds every whole number.
_WORD = r"[^\W\d]\w*"
_QUOTED = "|".join(f"{mark}(?:[^{mark}]|{mark}{mark})*{mark}" for mark in "\"'`")
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(rf"{_NUMBER}|not\s+in\b|{_WORD}|{_QUOTED}|\*\*|[<>=!]=|\S")
_KEYWORDS = ("and", "or", "not", "in")
_INSTEAD = {"=": "==", "^": "**", "&": "and", "|": "or", "!": "not", "~": "not", "[": "("}


def _truth(x: Any) -> Any:
    return np.abs(np.sign(x))


def _both(a: Any, b: Any) -> Any:
    return np.where((a == 0) | (b == 0), 0.0, _truth(a) * _truth(b))


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "or": lambda a, b: 1 - _both(1 - _truth(a), 1 - _truth(b)),
    "and": _both,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "min": np.minimum,
    "max": np.maximum,
}
_FUNCTIONS = {"log": np.log, "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs}
_SIGNS = {"not": lambda x: 1 - _truth(x), "-": np.negative, "+": np.positive}
_UNARY: dict[str, Any] = {**_FUNCTIONS, **_SIGNS}
_ORDERINGS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_PRECEDENCE = {
    "or": ("or",),
    "and": ("and",),
    "comparison": ("==", "!=", "in", "not in", *_ORDERINGS),
    "sum": ("+", "-"),
    "product": ("*", "/"),
}


@dataclass(frozen=True)
class Rows:
    """What expressions are evaluated on.

    Attributes:
        column: Returns the column of that name, or raises an error that lists the choices.
        place: Says where a row is, for a message: "for link 7".
        remedy: How else than by hand a column, `{}`, can be filled in.
        weights: How many observations each row stands for, in finding the commonest category.
    """

    count: int
    column: Callable[[str], Column]
    place: Callable[[Any], str]
    remedy: str = ""
    weights: Floats | None = None

    def places(self, faulty: Bools) -> str:
        """Return where the first of these rows is, and how many more there are."""
        others = int(faulty.sum()) - 1
        return self.place(faulty.argmax()) + f" and {counted(others, 'other')}" * (others > 0)


class Expression(NamedTuple):
    """A parsed expression, or a part of one. Make one with `parse`.

    Attributes:
        kind: "name", "constant", "list", "()", "unary", "call", "power", or a key of the
            precedence table, for operands in a row.
        text: As it was written.
        value: The name, constant, function or unary operator; or the operators between `parts`.
    """

    kind: str
    text: str
    value: Any = None
    parts: tuple["Expression", ...] = ()

    def walk(self) -> Iterator["Expression"]:
        """Yield this and all that it holds."""
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def names(self) -> list[str]:
        """The columns that it uses."""
        return list(dict.fromkeys(part.value for part in self.walk() if part.kind == "name"))

    def matches(self) -> Iterator[tuple["Expression", Any]]:
        """Yield each column that is tested for being a constant, with that constant."""
        for node in self.walk():
            for at, operator in enumerate(node.value if node.kind == "comparison" else ()):
                pair = node.parts[at : at + 2]
                for column, other in (pair, pair[::-1]) if operator not in _ORDERINGS else ():
                    if column.kind == "name" and other.kind in ("constant", "list"):
                        values = other.value if other.kind == "list" else [other.value]
                        yield from ((column, value) for value in values)

    def values(self, rows: Rows) -> Column:
        """Return each row's number or text, blanks and all."""
        with np.errstate(all="ignore"):
            found = self._evaluate(rows)
        if isinstance(found, str):
            codes, labels = text_column(np.array([found]))
            return LabelColumn(np.broadcast_to(codes, rows.count), labels)
        if isinstance(found, LabelColumn):
            return found
        return np.broadcast_to(self._as_numbers(found), rows.count)

    def numbers(self, rows: Rows) -> Floats:
        """Return each row's number, or name a row where it is blank, not finite or huge."""
        found: Floats = self._as_numbers(self.values(rows))
        if found.min(initial=0) >= -LARGEST and found.max(initial=0) <= LARGEST:
            return found
        if not np.isfinite(found).all():
            raise self.fault(rows, ~np.isfinite(found))
        huge = np.abs(found) > LARGEST
        raise InputError(
            f"{self.text} is {found[huge.argmax()]:g} {rows.places(huge)}, and the limit is "
            f"±{LARGEST:g}. Scale it down; or if that value stands for a blank, fill it in."
        )

    def fault(self, rows: Rows, faulty: Bools) -> InputError:
        """Return the error for rows that have no finite value, with the column to blame."""
        row, cells = faulty.argmax(), []
        for name in self.names:
            column, remedy = rows.column(name), rows.remedy.format(name)
            if (blank := blanks(column))[row]:
                return InputError(
                    f"{name} is blank {rows.places(blank & faulty)}, and a blank is not zero. "
                    f"Fill it in{remedy}."
                )
            if isinstance(column, LabelColumn):
                cells.append(f"{name} is {column.labels[column.codes[row]]!r}")
            elif np.isinf(column[row]):
                where = rows.places(np.isinf(column) & faulty)
                return InputError(f"{name} is infinite {where}. Replace it{remedy}.")
            else:
                cells.append(f"{name} is {column[row]:g}")
        return InputError(
            f"{self.text} is not a finite number {rows.places(faulty)}"
            f"{', where ' * bool(cells)}{listing(cells)}. Keep it in range, as in log(max(x, 1))."
        )

    def _evaluate(self, rows: Rows) -> Any:
        numbers = (part._as_numbers(part._evaluate(rows)) for part in self.parts)
        match self.kind, self.value:
            case "constant" | "list", _:
                return self.value
            case "name", _:
                return rows.column(self.value)
            case "()", _:
                return self.parts[0]._evaluate(rows)
            case "comparison", _:
                return reduce(_both, self._comparisons(rows))
            case "call", "min" | "max":
                return reduce(_ARITHMETIC[self.value], numbers)
            case "call", "category":
                raise InputError(
                    f"{self.text} gives several features, so it can only be a feature or multiply "
                    "one. To ask for one category, use ==."
                )
            case "call" | "unary", _:
                return _UNARY[self.value](next(numbers))
        result = next(numbers)
        for operator, operand in zip(self.value, numbers, strict=True):
            result = _ARITHMETIC[operator](result, operand)
        return result

    def _comparisons(self, rows: Rows) -> Iterator[Any]:
        b = self.parts[0]._evaluate(rows)
        for operator, left, right in zip(self.value, self.parts, self.parts[1:], strict=False):
            a, b = b, right._evaluate(rows)
            if operator in _ORDERINGS and (isinstance(a, str) or isinstance(b, str)):
                raise InputError(
                    f"In {self.text}, {operator} is given text, which has no order. Compare "
                    'numbers, without quotes; or list the categories, as in type in ("a", "b").'
                )
            if operator not in _ORDERINGS and (right.kind == "list" or not right.names):
                found = left._among(a, b if right.kind == "list" else [b])
            elif operator not in _ORDERINGS and isinstance(a, str | int):
                found = right._among(b, [a])
            elif operator not in _ORDERINGS and is_text(a) and is_text(b):
                same = np.append(a.labels.find(b.labels.values), BLANK)[b.codes] == a.codes
                found = np.where(blanks(a) | blanks(b), np.nan, same)
            else:
                x, y = left._as_numbers(a), right._as_numbers(b)
                holds = _ORDERINGS.get(operator, np.equal)(x, y)
                found = np.where(np.isnan(x) | np.isnan(y), np.nan, holds)
            yield 1 - found if operator in ("!=", "not in") else found

    def _among(self, values: Any, constants: Sequence[float | str]) -> Any:
        """Return 1 where `values`, which are this expression's, equal one of the constants."""
        keys = {label_key(constant) for constant in constants}
        if isinstance(values, str):
            return np.float64(label_key(values) in keys)
        if_blank = 1.0 if "" in keys else 0.0 if not keys - {""} else np.nan
        is_long = any(key.isdecimal() and float(key) >= _EXACT for key in keys)
        if is_text(values) or (is_long and isinstance(values, LabelColumn)):
            found = [label_key(label) in keys for label in values.labels]
            return np.append(found, if_blank)[values.codes]
        if is_long:
            raise InputError(
                f"{self.text} is read as numbers, which hold only about 15 digits, so it cannot be "
                f"matched with {max(keys, key=len)}. Give such labels a letter, or shorten them."
            )
        numbers = self._as_numbers(values)
        wanted = [as_number(self.text, key) for key in keys - {""}]
        return np.where(np.isnan(numbers), if_blank, np.isin(numbers, wanted))

    def _as_numbers(self, values: Any) -> Any:
        if isinstance(values, str | list) or is_text(values):
            raise InputError(
                f"{self.text} holds text, where numbers are needed. Compare it, as in type == "
                '"bus". A column\'s name takes `back-quotes`, or none.'
            )
        if not isinstance(values, LabelColumn):
            return np.float64(values) if isinstance(values, int) else values
        labels = values.labels.values
        numbers = labels == "true" if labels.dtype.kind == "U" else labels
        return np.append(numbers, np.nan)[values.codes]


@lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    """Return the expression that `text` spells, or say what is wrong with it."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(
            f"The expression {text[:30]!r}… has {len(text):,} characters, and the most is "
            f"{MOST_CHARACTERS:,}. Work part of it out in a column."
        )
    parser = _Parser(text)
    found = parser.operands(0)
    parser.expect("", "an operator")
    return found


class _Parser:
    """Recursive descent. Operands in a row make one node, so only nesting adds depth."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._depth = text, 0, 0
        self._spans = [token.span() for token in _TOKEN.finditer(text)] + [(len(text),) * 2]

    @property
    def _token(self) -> str:
        return re.sub(r"^not\s+in$", "not in", self._text[slice(*self._spans[self._at])])

    def _take(self, *wanted: str) -> str | None:
        if (token := self._token) not in wanted:
            return None
        self._at += bool(token)
        return token

    def expect(self, token: str, what: str) -> None:
        if self._take(token) is None:
            raise self._unexpected(what)

    def _unexpected(self, what: str) -> InputError:
        if not (token := self._token):
            return self._fault(f"it ends where {what} should follow.")
        if token in "\"'`":
            return self._fault(f"this {token} is never closed.")
        hint = f"Write {_INSTEAD[token]}" if token in _INSTEAD else "Put odd names in `back-quotes`"
        return self._fault(f"{token!r} stands where {what} should. {hint}.")

    def _fault(self, message: str) -> InputError:
        at = self._spans[self._at][0] + 1
        return InputError(f"In {self._text!r}, at character {at}: {message}")

    def _node(self, kind: str, first: int, value: Any, *parts: Expression) -> Expression:
        text = self._text[self._spans[first][0] : self._spans[self._at - 1][1]]
        return Expression(kind, text, value, parts)

    def _nested(self, level: int) -> Expression:
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise self._fault(f"it is nested more than {MOST_DEPTH} deep. Simplify it.")
        found = self.operands(level)
        self._depth -= 1
        return found

    def operands(self, level: int) -> Expression:
        """Read all that binds at least as tightly as this level of `_PRECEDENCE`."""
        first = self._at
        if level == len(_PRECEDENCE):
            if sign := self._take("-", "+"):
                return self._node("unary", first, sign, self._nested(level))
            base = self._atom()
            if not self._take("**"):
                return base
            return self._node("power", first, ("**",), base, self._nested(level))
        kind, known = list(_PRECEDENCE.items())[level]
        if kind == "comparison" and self._take("not"):
            return self._node("unary", first, "not", self._nested(level))
        parts, operators = [self.operands(level + 1)], []
        while parts[-1].kind != "list" and (operator := self._take(*known)):
            operators.append(operator)
            parts.append(self._list() if operator.endswith("in") else self.operands(level + 1))
        return self._node(kind, first, tuple(operators), *parts) if operators else parts[0]

    def _atom(self) -> Expression:
        first, token = self._at, self._token
        if token == "(":
            inside = self._arguments()
            if len(inside) > 1:
                raise self._fault("a list can only follow `in`. For a decimal mark, use a point.")
            if inside[0].kind == "constant":
                return self._node("constant", first, inside[0].value)
            return self._node("()", first, None, *inside)
        is_word = re.fullmatch(_WORD, token) and token not in _KEYWORDS
        if not (is_word or re.fullmatch(f"{_NUMBER}|{_QUOTED}", token)):
            raise self._unexpected("a name or a number")
        self._at += 1
        if token[0] in "\"'`":
            kind = "name" if token[0] == "`" else "constant"
            return self._node(kind, first, token[1:-1].replace(token[0] * 2, token[0]))
        if not is_word:
            is_long = token.isdecimal() and _EXACT <= float(token) < np.inf  # It may be a label.
            return self._node("constant", first, int(token) if is_long else np.float64(token))
        if self._token != "(":
            return self._node("name", first, token)
        if token not in (known := [*_FUNCTIONS, "min", "max", "category"]):
            hint = suggestion(token, known)
            raise self._fault(f"{token} is no function; they are {listing(known, 9)}.{hint}")
        inside, takes_several = self._arguments(), token in ("min", "max")
        if (len(inside) > 1) != takes_several:
            raise self._fault(f"give {token} {'two or more values' if takes_several else 'one'}.")
        return self._node("call", first, token, *inside)

    def _arguments(self) -> list[Expression]:
        self.expect("(", "(")
        found = [self._nested(0)]
        while self._take(",") and self._token != ")":
            found.append(self._nested(0))
        self.expect(")", ")")
        return found

    def _list(self) -> Expression:
        first, items = self._at, self._arguments()
        if any(item.names for item in items):
            raise self._fault('list only numbers or quoted text, as in ("bus", "tram").')
        with np.errstate(all="ignore"):
            nothing = Rows(1, lambda name: np.empty(0), str)
            return self._node("list", first, [item._evaluate(nothing) for item in items])


def quoted(name: str) -> str:
    """Return the expression that is just this column."""
    is_plain = re.fullmatch(_WORD, name) and name not in _KEYWORDS
    return name if is_plain else f"`{name.replace('`', '``')}`"


def split_outside(text: str, separator: str = ",") -> list[str]:
    """Split `text` where the regular expression `separator` is outside brackets and quotes."""
    pieces, start, depth = [], 0, 0
    for found in re.finditer(rf"(?<!\w)(?:{_QUOTED})|[()]|({separator})", text):
        depth += {"(": 1, ")": -1}.get(found[0], 0)
        if found[1] and not depth:
            pieces.append(text[start : found.start()])
            start = found.end()
    # Brackets that do not match belong to a column's name.
    return re.split(separator, text) if depth else [*pieces, text[start:]]


def expressions_in(text: str) -> list[str]:
    """Return the items of a list such as "time, max(cost, toll)"."""
    return [each.strip() for each in split_outside(text)]


def text_column(texts: Any) -> LabelColumn:
    """Return an array of text, in which "" is a blank, as a column."""
    codes, labels = LabelColumn.of(texts)
    return LabelColumn(np.where(texts == "", BLANK, codes), labels).compacted()


def take(column: Column, rows: Any) -> Column:
    """Return a column's values at these rows."""
    if isinstance(column, LabelColumn):
        return LabelColumn(column.codes[rows], column.labels)
    return np.asarray(column[rows])


def is_text(values: Any) -> bool:
    """Return whether these are labels other than numbers, or true and false."""
    if not isinstance(values, LabelColumn) or (labels := values.labels.values).dtype.kind != "U":
        return False
    return len(labels) > 2 or not {*labels.tolist()} <= {"true", "false"}


def blanks(column: Column) -> Bools:
    """Return which rows are blank."""
    return np.asarray(
        column.codes == BLANK if isinstance(column, LabelColumn) else np.isnan(column)
    )


def as_number(name: str, text: str) -> float:
    """Return the number with which the column `name` is to be compared."""
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError as error:
        raise InputError(f"{name} holds numbers, and {text!r} is not one.") from error
