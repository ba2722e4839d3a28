"""Traces, their simulation, and the links near a fix."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ulterior import InputError
from ulterior.core.arrays import segment_of
from ulterior.routes import Network, Traces, Trips, generate_city, simulate_traces
from ulterior.routes.geometry import Lines
from ulterior.routes.traces.candidates import grid_of, near_links, points_along


def straight_road(n_links, metres=100.0):
    road = Network.of(range(n_links), range(1, n_links + 1))
    places = np.column_stack([metres * np.arange(n_links + 1), np.zeros(n_links + 1)])
    return replace(road, coordinates=places, degrees=False)


@pytest.mark.parametrize("radius", [3.0, 40.0, 900.0])
def test_near_links_are_those_that_a_fine_sampling_of_every_line_finds(radius):
    generator = np.random.default_rng(0)
    points = generator.uniform(-300, 300, (30, 1, 2)) + generator.normal(0, 60, (30, 4, 2))
    points[0, 1:] = points[0, 0]  # A link of no length.
    points[1, :, 1], points[2, :, 0] = 40, -80  # Due east, and due north.
    lines = Lines(np.arange(0, 121, 4), points.reshape(-1, 2))
    fixes = generator.uniform(-400, 400, (150, 2))
    found = near_links(grid_of(lines, radius), fixes)

    shares = np.linspace(0, 1, 500)[:, None]
    sampled = (points[:, :-1, None] + shares * np.diff(points, axis=1)[:, :, None]) @ [1, 1j]
    least = np.abs((fixes @ [1, 1j])[:, None, None] - sampled.reshape(30, -1)).min(axis=2)
    fix, distances = segment_of(found.start), np.full(least.shape, np.inf)
    distances[fix, found.links] = found.distances
    assert np.isfinite(distances).sum() == len(fix) > 0
    assert np.isfinite(distances[least < radius]).all()
    assert found.distances.max() <= radius
    np.testing.assert_allclose(found.distances, least[fix, found.links], atol=0.3)
    nearest = points_along(lines, found.links, found.along)
    np.testing.assert_allclose(np.hypot(*(nearest - fixes[fix]).T), found.distances, atol=1e-8)


def test_simulated_fixes_have_the_spacing_and_the_noise_that_were_asked_for():
    trips = Trips.of(straight_road(500), [range(500)] * 20)
    exact = simulate_traces(trips, 50, 0, unevenness=0.3, ends="node", seed=0)
    gaps = np.delete(np.diff(exact.points[:, 0]), exact.start[1:-1] - 1)
    np.testing.assert_allclose([gaps.mean(), gaps.std()], [50, 15], rtol=0.02)
    np.testing.assert_allclose(exact.points[exact.start[:-1], 0], 0, atol=1e-6)
    np.testing.assert_allclose(exact.points[exact.start[1:] - 1, 0], 50_000)
    assert np.median(np.diff(exact.times)) == 5

    errors = simulate_traces(trips, 50, 7, correlation=0.6, seed=0).points[:, 1]
    assert errors.std() == pytest.approx(7, rel=0.03)
    assert np.corrcoef(errors[1:], errors[:-1])[0, 1] == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_fixes_are_sorted_by_trace_and_time_and_blanks_are_counted(zone):
    times = pd.Series(pd.to_datetime([9, 5, 2, None, 7], unit="s", utc=bool(zone)))
    lon = np.array([0.001, 0.002, 0.003, 0.004, np.nan])
    times = times.dt.tz_convert(zone) if zone else times
    traces = Traces.of(generate_city(4, seed=0), list("babab"), times, lon, lon / 2)
    table = traces.table()
    assert table["trip_id"].tolist() == ["a", "b", "b"]
    assert table["time"].tolist() == [5, 2, 9]
    np.testing.assert_allclose(table["lon"], [0.002, 0.003, 0.001])
    assert traces.left_out == {"blank": 2}
    assert traces.select([1]).times.tolist() == [2, 9]


def test_faulty_arrays_are_refused():
    city = generate_city(4, seed=0)
    with pytest.raises(InputError, match="each of the 2 fixes"):
        Traces.of(city, [1, 1], None, [0], [0, 0])
    with pytest.raises(InputError, match="longitude first"):
        Traces.of(city, [1], None, [31], [121])
