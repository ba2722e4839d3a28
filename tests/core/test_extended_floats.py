"""Floats of extended range, one and eight at a time, against exact fractions and decimals."""

import operator
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from ulterior.core.native import extended
from ulterior.core.native.extended import EXTENDED, PLAIN, from_logs, to_logs
from ulterior.core.native.jit import inner

EPSILON = Fraction(1, 2**52)
KINDS = pytest.mark.parametrize("kind", [PLAIN, EXTENDED], ids=["plain", "extended"])


def exact(number):
    return Fraction(number.real) * Fraction(2) ** int(number.imag if number.real else 0)


def is_close(found, expected, ulps):
    return abs(exact(found) - expected) <= ulps * EPSILON * expected


def numbers(kind, seed, *shape):
    """Positive numbers: of like sizes, of sizes far apart, and, if extended, beyond any float."""
    rng = np.random.default_rng(seed)
    logs = rng.normal(size=shape) * rng.choice([1, 30], shape)
    return from_logs(logs + (kind == EXTENDED) * rng.choice([-5000, 0, 3000], shape), kind)


@KINDS
@pytest.mark.parametrize(
    ("name", "expected"),
    [("plus", operator.add), ("times", operator.mul), ("over", operator.truediv)],
)
def test_arithmetic_is_right_to_the_last_place(name, expected, kind):
    function = getattr(extended, name)
    apply = inner(lambda x, y: function(x, y))
    left, right = numbers(kind, 0, 2, 500)
    left[:50] = 0
    for x, y in zip(left, right, strict=True):
        assert is_close(apply(x, y), expected(exact(x), exact(y)), 1)


def test_as_a_float_a_number_is_exact_or_underflows_to_zero():
    as_float = inner(lambda x: extended.as_float(x))
    for exponent in (-1022, -1, 0, 700, 1023):
        assert Fraction(as_float(complex(1.25, exponent))) == exact(complex(1.25, exponent))
    assert as_float(1.25 - 1100j) == as_float(5000j) == 0
    assert as_float(1.25 + 5000j) > 1e308


@inner
def multiply_rows(matrix):
    """Return Σ row 0 × row 1, and add row 0 × matrix[1, 0] to row 2."""
    total = extended.repeated(matrix[3, 0])
    for j in range(0, matrix.shape[1], 8):
        first, factor = extended.load(matrix, 0, j), extended.repeated(matrix[1, 0])
        total = extended.add_product(total, first, extended.load(matrix, 1, j))
        sums = extended.add_product(extended.load(matrix, 2, j), first, factor)
        extended.store(matrix, 2, j, sums)
    return extended.added_up(total)


@KINDS
@pytest.mark.parametrize("length", [1, 7, 8, 9, 30])
def test_eight_at_a_time_stops_at_the_end_of_a_row(length, kind):
    matrix = numbers(kind, length, 4, length)
    matrix[3] = matrix[0, 1::4] = matrix[2, ::3] = 0
    x, y, z = ([exact(number) for number in row] for row in matrix[:3])
    assert is_close(multiply_rows(matrix), sum(map(operator.mul, x, y)), 4)
    for found, first, before in zip(matrix[2], x, z, strict=True):
        assert is_close(found, before + first * y[0], 1)
    assert not matrix[3].any()


def test_logs_of_any_size_go_in_and_come_back():
    logs = np.array([-1e6, -5000.25, -745.2, -1.0, 0.0, 0.5, 710.0, 1e6])
    found = from_logs(logs, EXTENDED)
    for log, number in zip(logs, found, strict=True):
        error = Decimal(number.real).ln() + Decimal(number.imag) * Decimal(2).ln() - Decimal(log)
        assert abs(error) <= 2 * np.spacing(max(abs(log), 1))
    np.testing.assert_allclose(to_logs(found), logs, rtol=1e-15)


@KINDS
def test_the_log_of_zero_and_of_nan(kind):
    logs = np.array([-np.inf, np.nan, np.inf])
    np.testing.assert_array_equal(to_logs(from_logs(logs, kind)), logs)
