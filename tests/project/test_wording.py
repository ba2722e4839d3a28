"""Numbers and findings read as their users would say them."""

import math

import pytest

from ulterior.core import text


@pytest.mark.parametrize(
    ("value", "written"),
    [(10894.2, "10900"), (-1849, "-1850"), (0.01228, "0.0123"), (2e-7, "2e-07"), (3e20, "3e+20")],
)
def test_a_number_of_ordinary_size_has_no_exponent(value, written):
    assert text.number(value, 3) == written


@pytest.mark.parametrize(
    ("ends", "written"),
    [
        ((1.2345, 1.9876), "1.23 to 1.99"),
        ((0.98712, 0.98734), "0.98712 to 0.98734"),
        ((-math.inf, math.inf), "-inf to inf"),
        ((0, 0), "0 to 0"),
    ],
)
def test_an_intervals_ends_are_told_apart(ends, written):
    assert text.span(*ends) == written
