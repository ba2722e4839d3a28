"""Traces from tables and GPX, however their columns and times are written."""

import gzip
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

import ulterior as ul
from ulterior import InputError
from ulterior.io import read_traces

LINKS = {"link_id": [1, 2], "from_node": [1, 2], "to_node": [2, 3]}
NODES = {"node_id": [1, 2, 3], "lon": [6.60, 6.61, 6.62], "lat": [46.5, 46.5, 46.51]}
FIXES = {"trip_id": list("aaab"), "lon": [6.6, 6.605, 6.61, 6.62], "lat": [46.5] * 3 + [46.51]}
START = datetime(2024, 3, 13, 23, 59, 50, tzinfo=UTC)
TIMES = [START + timedelta(seconds=seconds) for seconds in (0, 5, 25, 60)]
SECONDS = [time.timestamp() for time in TIMES]


@pytest.fixture(scope="module")
def street():
    return ul.io.read_network(LINKS, nodes=NODES)


def assert_fixes(traces, ids=FIXES["trip_id"]):
    table = traces.table()
    assert table["trip_id"].tolist() == ids
    np.testing.assert_allclose(table["time"], SECONDS, rtol=0, atol=1e-3)
    for axis in "lon", "lat":
        np.testing.assert_allclose(table[axis], FIXES[axis], rtol=0, atol=1e-8)


def in_zones(time):
    return time.astimezone(timezone(timedelta(hours=time.second % 3, minutes=30)))


@pytest.mark.parametrize(
    "written",
    [
        *(
            lambda time, form=form: time.strftime(form)
            for form in [
                "%Y-%m-%dT%H:%M:%SZ",
                "%Y-%m-%d %H:%M:%S.%f UTC",
                "%Y/%m/%d %I:%M:%S %p",
                "%Y%m%d%H%M%S",
                "%Y%m%dT%H%M%SZ",
                "%Y:%m:%d %H:%M:%S",
                "%d.%m.%Y, %H:%M:%S",
                "%m/%d/%y %I:%M:%S %p",
                "%a, %d %b %Y %H:%M:%S GMT",
            ]
        ),
        lambda time: in_zones(time).isoformat(),
        lambda time: in_zones(time).strftime("%d/%m/%Y %H:%M:%S %z"),
        lambda time: time.timestamp(),
        lambda time: int(time.timestamp()) * 1000,
        lambda time: int(time.timestamp()) * 10**9,
        lambda time: time.timestamp() / 86_400 + 25_569,
    ],
)
def test_times_as_people_write_them(street, tmp_path, written):
    ul.io.write_table(FIXES | {"time": [*map(written, TIMES)]}, path := tmp_path / "gps.csv")
    assert_fixes(read_traces(path, street))


def test_other_names_any_order_and_a_date_beside_a_clock(street):
    frame = pd.DataFrame(FIXES | {"time": pd.DatetimeIndex(TIMES).tz_convert("Asia/Tokyo")})
    assert_fixes(read_traces(frame[::-1], street))
    frame.columns = ["Agent ID", "lng", "Latitude", "Time"]
    frame["Time"] = [f"{time:%H:%M:%S}" for time in TIMES]
    for form in "%d/%m/%Y", "%Y%m%d":
        dated = frame.assign(Date=[time.strftime(form) for time in TIMES])
        assert_fixes(read_traces(dated.iloc[[2, 3, 0, 1]], street))
    with pytest.raises(InputError, match="could come first, or after midnight"):
        read_traces(frame, street)


def test_what_is_in_doubt_is_asked(street):
    with pytest.raises(InputError, match="the day or the month could come first"):
        read_traces(FIXES | {"time": ["03/04/2024 10:00"] * 4}, street)
    with pytest.raises(InputError, match="--column time=fix_time"):
        read_traces(FIXES | {"fix_time": SECONDS}, street)
    with pytest.raises(InputError, match="swapped"):
        read_traces(FIXES | {"lon": FIXES["lat"], "lat": FIXES["lon"]}, street)
    with pytest.raises(InputError, match=r"row 1: .* is no longitude and latitude.*--gps-crs"):
        read_traces({"trip_id": [1], "x": [316_000], "y": [5_152_000]}, street)
    with pytest.warns(ul.UlteriorWarning, match="one trace"):
        assert len(read_traces({"id": [1, 2], "lon": [6.6] * 2, "lat": [46.5] * 2}, street)) == 1


def test_travellers_may_each_have_a_trip_1(street):
    table = FIXES | {"trip_id": [1] * 4, "vehicle": list("aaab"), "time": SECONDS}
    with pytest.warns(ul.UlteriorWarning, match="labelled by both"):
        assert_fixes(read_traces(table, street), ["a/1", "a/1", "a/1", "b/1"])


def test_what_is_left_out_is_counted_and_columns_are_kept(street):
    table = pd.DataFrame(FIXES | {"time": SECONDS, "n": [2, 2, 2, 3], "who": list("xxxy")})
    bad = table.iloc[[0] * 4].assign(trip_id=["0", "a", None, "a"], lat=[None, 999, 46.5, 46.5])
    bad = bad.assign(time=[1, 1, 1, None])
    traces = read_traces(pd.concat([bad, table]), street, frequency_weights="n", groups="who")
    assert_fixes(traces)
    assert traces.left_out == {"blank": 3, "off the globe": 1}
    assert (traces.weights.tolist(), traces.weight_kind) == ([2, 3], "frequency")
    assert traces.columns["who"].tolist() == ["x", "y"]
    with pytest.raises(InputError, match="row 2: n changes within a trip"):
        read_traces(table.assign(n=[1, 2, 1, 1]), street, weight="n")


def test_fixes_in_another_projection_or_as_points(street, tmp_path):
    geopandas = pytest.importorskip("geopandas")
    points = geopandas.points_from_xy(FIXES["lon"], FIXES["lat"], crs=4326).to_crs(32632)
    table = {"trip_id": FIXES["trip_id"], "time": TIMES}
    assert_fixes(read_traces(table | {"x": points.x, "y": points.y}, street, crs="EPSG:32632"))
    (frame := geopandas.GeoDataFrame(table, geometry=points)).to_file(tmp_path / "gps.gpkg")
    frame.to_parquet(tmp_path / "gps.parquet")
    for source in frame, tmp_path / "gps.gpkg", tmp_path / "gps.parquet":
        assert_fixes(read_traces(source, street))


def test_gpx_as_gdal_writes_it_alone_and_in_a_folder(street, tmp_path):
    geopandas = pytest.importorskip("geopandas")
    cells = {"track_fid": [0, 0, 0, 1], "track_seg_id": [0, 0, 1, 0], "time": TIMES}
    points = geopandas.points_from_xy(FIXES["lon"], FIXES["lat"], crs=4326)
    frame = geopandas.GeoDataFrame(cells, geometry=points)
    (folder := tmp_path / "rides").mkdir()
    for path, rows in {tmp_path / "all.gpx": frame, folder / "a.GPX": frame[:3]}.items():
        rows.to_file(path, driver="GPX", layer="track_points")
    assert_fixes(read_traces(tmp_path / "all.gpx", street), ["all-1"] * 3 + ["all-2"])

    route = f'<rte><rtept lat="46.51" lon="6.62"><time>{TIMES[3].isoformat()}</time></rtept></rte>'
    text = f' <?xml version="1.0"?><gpx version="1.0"><wpt lat="1" lon="1"/>{route}</gpx>'
    (folder / "b.gpx.gz").write_bytes(gzip.compress(text.encode()))
    assert_fixes(traces := read_traces(folder, street))
    assert traces.left_out == {"waypoint": 1}
    (folder / "c.gpx").write_text(text[:60])
    with pytest.raises(InputError, match=r"c\.gpx is damaged"):
        read_traces(folder, street)
