"""Times that are written as plain numbers: Unix times, and digits such as 20260131083000."""

import numpy as np

from ulterior.core.types import Floats

DAY = 86_400.0


def unix_ticks(low: float, high: float) -> float | None:
    """Return the ticks in a second, if numbers in this range are Unix times from 1985 to 2096."""
    return next((n for n in (1, 1e3, 1e6, 1e9) if 5e8 * n < low <= high < 4e9 * n), None)


def seconds_of_digits(stamps: Floats) -> Floats:
    """Return seconds for numbers such as 20260131083000, from 1800 to 2200; NaN for any other."""
    is_time = (stamps >= 1800e10) & (stamps < 2201e10)
    whole = np.where(is_time, stamps, 0).astype(np.int64)
    year, month, day, hour, minute, second = np.unravel_index(whole, (10_000, *[100] * 5))
    first = (12 * (year - 1970) + month - 1).astype("M8[M]")
    date = first.astype("M8[D]") + (day - 1)
    is_time &= (month >= 1) & (month <= 12) & (date.astype("M8[M]") == first)
    is_time &= (hour <= 24) & (minute < 60) & (second <= 60)  # Midnight, and a leap second.
    seconds = date.astype(float) * DAY + 3600 * hour + 60 * minute + second + stamps % 1
    return np.where(is_time, seconds, np.nan)


def seconds_of_dates(numbers: Floats) -> Floats | None:
    """Return seconds if all are like one of 202601 to 20260131083000."""
    low = numbers.min()
    for n_digits in 6, 8, 10, 12, 14:
        first_year = 1900 if n_digits == 10 else 1800  # Before that, ten digits are a Unix time.
        if first_year <= low // 10 ** (n_digits - 4) <= 2200 and not (numbers % 1).any():
            first_day = 1e6 if n_digits == 6 else 0
            seconds = seconds_of_digits(numbers * 10.0 ** (14 - n_digits) + first_day)
            if not np.isnan(seconds).any():
                return seconds
    return None


def seconds_of_stamps(numbers: Floats) -> Floats | None:
    """Return seconds if all are dates in digits, or all are Unix times."""
    if (seconds := seconds_of_dates(numbers)) is not None:
        return seconds
    ticks = unix_ticks(numbers.min(), numbers.max())
    return None if ticks is None else numbers / ticks
