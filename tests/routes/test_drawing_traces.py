"""The map of traces over their routes, and the demo's traces."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import ulterior as ul
from ulterior.report.traces import plot_traces


def test_the_demos_traces_are_drawn_over_the_routes_that_were_driven(demo):
    network = ul.io.read_network(demo / "city/links.csv", nodes=demo / "city/nodes.csv")
    traces = ul.io.read_traces(demo / "city/traces.csv", network).select(slice(20))
    traces.points[traces.start[3] + 2] += 5000
    found = ul.routes.match(traces)
    driven = ul.io.read_trips(demo / "city/trips.csv", network)
    assert np.mean([link in found.trips[n] for n in range(20) for link in driven[n]]) > 0.9

    (panel,) = plot_traces(found, [3], ax=Figure().add_subplot()).child_axes
    drawn = {line.get_label(): line.get_xydata() for line in panel.lines}
    own = traces.points[traces.start[3] : traces.start[4]]
    np.testing.assert_array_equal(drawn["fix"], np.delete(own, 2, axis=0))
    np.testing.assert_array_equal(drawn["left out"], own[[2]])
    apart = np.linalg.norm(drawn["fix"][:, None] - drawn["route"], axis=2)
    assert np.nanmin(apart, axis=1).max() < 100  # A block.
    assert panel.get_xlim()[1] < own[2, 0]

    panels = plot_traces(found, ax=Figure().add_subplot()).child_axes
    least_sure = found.trips.ids[found.trips.columns["confidence"].argmin()]
    assert panels[3].get_title("left").startswith(f"Trace {least_sure},")
    with pytest.raises(ul.InputError, match="no trace 'x'"):
        plot_traces(found, ["x"])
