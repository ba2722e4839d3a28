"""Maps as GeoPandas, GDAL, NetworkX and Osmium write them, on towns whose answer is known."""

import json
import sys
import zipfile

import networkx as nx
import numpy as np
import pytest

import ulterior as ul
from ulterior import InputError
from ulterior.io import read_network
from ulterior.routes.geometry import turn_sides

geopandas, osmium, pyproj = map(pytest.importorskip, ["geopandas", "osmium", "pyproj"])

CORNER = np.array([583_000, 4_507_000])  # In New York, by UTM.
UTM_SCALE = 0.99968


def drawn(lines, **columns):
    """A frame of lines, given in metres from the corner."""
    texts = [", ".join("{} {}".format(*(CORNER + point)) for point in line) for line in lines]
    shapes = geopandas.GeoSeries.from_wkt([f"LINESTRING ({text})" for text in texts], crs=32618)
    return geopandas.GeoDataFrame(columns, geometry=shapes)


def town():
    """Link 2 ends straight ahead of link 1, but sets off to the left. Link 3 is drawn backwards."""
    return drawn(
        [[(0, 0), (0, 100)], [(0, 100), (-40, 100), (-40, 200), (0, 200)], [(0, 300), (0, 200)]],
        link_id=[1, 2, 3],
        u=[10, 11, 12],
        v=[11, 12, 13],
        lanes=["2", "['1', '2']", None],
        maxspeed=["30 mph", "50", None],
    )


def by_link(network, name):
    return dict(zip(network.links, network.link_attributes[name].tolist(), strict=True))


def ways(network):
    """Each link's first and last point, in metres from the corner."""
    start, points = network.lines()
    tips = (points[np.column_stack([start[:-1], start[1:] - 1])] - CORNER).round().reshape(-1, 4)
    return dict(zip(network.links, map(tuple, tips.tolist()), strict=True))


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        ("town.shp", 2263),
        ("town.shp.zip", 4326),
        ("town.gpkg", 3857),
        ("town.geojson", 32618),
        ("town.parquet", 2263),
        ("town.fgb", 4269),
        (None, "+proj=laea +lat_0=-20 +lon_0=10"),  # It bends right angles out of recognition.
    ],
)
def test_every_format_and_projection_gives_the_same_town(tmp_path, name, crs):
    source = frame = town().to_crs(crs)
    if name:
        (frame.to_parquet if "parquet" in name else frame.to_file)(source := tmp_path / name)
    network = read_network(source)
    table = network.table()
    assert (table["from_node"].tolist(), table["to_node"].tolist()) == ([10, 11, 12], [11, 12, 13])
    np.testing.assert_allclose(table["length_m"] * UTM_SCALE, [100, 180, 100], rtol=2e-5)
    np.testing.assert_allclose(table["lanes"], [2, 1.5, np.nan])
    np.testing.assert_allclose(table["maxspeed"], [48.28032, 50, np.nan])
    assert turn_sides(network, "").tolist() == [1, 1]

    network.save(tmp_path / "town.ul")
    ul.io.write_geojson(ul.load(tmp_path / "town.ul"), out := tmp_path / "out.geojson")
    line = json.loads(out.read_text())["features"][1]["geometry"]["coordinates"]
    np.testing.assert_allclose(line, town().to_crs(4326).geometry[1].coords, rtol=0, atol=1e-7)


def test_layers_and_nodes_in_another_system(tmp_path):
    path, points = tmp_path / "town.gpkg", CORNER + [(0, y) for y in (0, 100, 200, 300)]
    nodes = geopandas.points_from_xy(*points.T, crs=32618).to_crs(4326)
    nodes = geopandas.GeoDataFrame({"osmid": [10, 11, 12, 13]}, geometry=nodes)
    nodes.to_file(path, layer="junctions")
    town().to_file(path, layer="today")
    np.testing.assert_allclose(
        read_network(path, nodes=path).coordinates, points, atol=1e-3, rtol=0
    )
    town()[:2].to_file(path, layer="planned")
    with pytest.raises(InputError, match=r"'(today|planned)' and .*--layer"):
        read_network(path)
    assert len(read_network(path, layer="planned").links) == 2


def test_a_zip_archive_with_a_folder_and_faulty_files(tmp_path):
    town().to_file(path := tmp_path / "town.shp")
    with zipfile.ZipFile(tmp_path / "my town.zip", "w") as archive:
        archive.writestr("__MACOSX/maps/._town.shp", "not a shapefile")
        for file in tmp_path.glob("town.*"):
            archive.write(file, f"maps/{file.name}")
    assert len(read_network(tmp_path / "my town.zip").links) == 3

    path.with_suffix(".prj").unlink()
    with pytest.raises(InputError, match=r"length_m cannot be measured.*--crs"):
        ul.routes.RouteFeatures.of(read_network(path), "length_m")
    assert by_link(read_network(path, crs="planar"), "length_m")[2] == 180
    path.with_suffix(".shx").unlink()
    with pytest.raises(InputError, match=r"needs its \.shx"):
        read_network(path)
    path.write_text("<OGRVRTDataSource></OGRVRTDataSource>")
    with pytest.raises(InputError, match=r"is no \.shp file"):
        read_network(path)
    with pytest.raises(InputError, match="No such file"):
        read_network(tmp_path / "other.gpkg")


def test_a_default_install_reads_geojson_and_is_told_of_the_extra(tmp_path, monkeypatch):
    for name in "town.geojson", "town.shp":
        town().to_crs(4326).to_file(tmp_path / name)
    for module in "pyogrio", "shapely", "pyproj", "osmium":
        monkeypatch.setitem(sys.modules, module, None)
    assert by_link(read_network(tmp_path / "town.geojson"), "length_m")[1] == pytest.approx(
        100.03, 1e-4
    )
    for name in "town.shp", "town.osm.pbf":
        with pytest.raises(ul.UlteriorError, match=r'^Reading .*pip install "ulterior\[geo\]"$'):
            read_network(tmp_path / name)


CROSSING = [
    [(-100, 0), (0, 0), (0, 0), (300, 0)],
    [(0, -100), (0, 0), (0, 100)],
    [(0.02, 100), (50, 100), (50, -50)],  # It all but meets the second, and bridges the first.
]


def test_lines_without_nodes_meet_where_they_share_a_point(tmp_path):
    frame = drawn(CROSSING, length_km=[0.4, 0.2, 0.2], speed_kmh=[30, 50, 50])
    frame.to_csv(tmp_path / "town.csv", index_label="link_id")
    for source in frame, tmp_path / "town.csv":
        with pytest.warns(ul.UlteriorWarning) as said:
            network = read_network(source, crs=32618)
        assert ["Cut at junctions: 2 lines" in str(each.message) for each in said] == [True, False]
        assert "all are two-way" in str(said[1].message)
        assert (len(network.links), len(network.nodes)) == (10, 6)
        assert ways(network)["0-2:reverse"] == (300, 0, 0, 0)
        found = [by_link(network, name)["0-2"] for name in ("length_km", "speed_kmh")]
        assert found == pytest.approx([0.3, 30])
        assert ul.io.read_trips({"links": ["0-1 1-2 2"]}, network)[0] == ["0-1", "1-2", "2"]


def test_a_line_for_each_direction_is_neither_cut_nor_doubled():
    street = [(0, 0), (10, 50), (0, 100)]
    assert len(read_network(drawn([street, street[::-1], [(0, 100), (0, 200)]])).links) == 3


@pytest.mark.parametrize(
    "oneway", [["F", "T", "B"], ["yes", "-1", None], [1, -1, 0], ["FT", "TF", "", "N"]]
)
@pytest.mark.filterwarnings("ignore:.*closed links")
def test_one_way_streets_in_each_tools_words(oneway):
    lines = [[(0, 100 * n), (0, 100 * n + 100)] for n in range(len(oneway))]
    found = ways(read_network(drawn(lines, oneway=oneway))).values()
    assert [way[1::2] for way in found] == [(0, 100), (200, 100), (200, 300), (300, 200)]


def test_graphml_is_the_graph_that_was_saved(tmp_path):
    graph = nx.MultiDiGraph(crs="epsg:4326")
    graph.add_nodes_from((n, {"x": "6.6", "y": str(46 + n / 100)}) for n in (9, 10))
    graph.add_edge(9, 10, oneway="True", lanes="['2', '3']", highway="['b', 'a']")
    bent = "LINESTRING (6.6 46.09, 6.61 46.095, 6.6 46.1)"
    graph.add_edge(9, 10, oneway="False", lanes="1", highway="c", geometry=bent)
    nx.write_graphml(graph, tmp_path / "town.graphml")
    table = read_network(tmp_path / "town.graphml").table()
    expected = {"link_id": ["9-10-0", "9-10-1"], "from_node": [9, 9], "oneway": [1, 0]}
    for name, values in (expected | {"lanes": [2.5, 1], "highway": ["a|b", "c"]}).items():
        assert table[name].tolist() == values
    ground = pyproj.Geod(ellps="WGS84").line_length
    lengths = ground([6.6, 6.6], [46.09, 46.1]), ground([6.6, 6.61, 6.6], [46.09, 46.095, 46.1])
    np.testing.assert_allclose(table["length_m"], lengths, rtol=1e-6)
    nx.write_graphml(nx.path_graph("abc"), tmp_path / "path.graphml")
    assert list(read_network(tmp_path / "path.graphml").links) == ["a-b", "b-a", "b-c", "c-b"]


def extract(path, ways, relations=(), tagged=None):
    """Node 23 is in row 2 and column 3 of a grid. Those from 90 are not in the file."""
    mutable = osmium.osm.mutable
    with osmium.SimpleWriter(str(path)) as writer:
        for node in sorted({node for nodes, _ in ways.values() for node in nodes if node < 90}):
            place = 24.9 + abs(node) % 10 / 1000, 60.1 + abs(node) // 10 / 1000
            writer.add_node(
                mutable.Node(id=node, location=place, tags=(tagged or {}).get(node, {}))
            )
        for way, (nodes, text) in ways.items():
            tags = {"highway": "residential"} | dict(tag.split("=") for tag in text.split())
            writer.add_way(mutable.Way(id=way, nodes=nodes, tags=tags))
        for number, (text, start, via, end) in enumerate(relations, 1):
            members = [("w", start, "from"), (*via, "via"), ("w", end, "to")]
            tags = {"type": "restriction"} | dict(tag.split("=") for tag in text.split())
            writer.add_relation(mutable.Relation(id=number, members=members, tags=tags))
    return path


BOTH, AHEAD, BACK, SHUT = {(11, 12), (12, 11)}, {(11, 12)}, {(12, 11)}, set()
STREETS = {
    "oneway=yes": (AHEAD, AHEAD, BOTH),
    "oneway=-1 oneway:bicycle=no": (BACK, BOTH, BOTH),
    "oneway=yes cycleway:left=opposite_lane": (AHEAD, BOTH, BOTH),
    "junction=roundabout": (AHEAD, AHEAD, BOTH),
    "highway=motorway": (AHEAD, SHUT, SHUT),
    "highway=trunk motorroad=yes": (BOTH, SHUT, SHUT),
    "highway=footway access=yes": (SHUT, SHUT, BOTH),
    "highway=footway bicycle=yes": (SHUT, BOTH, BOTH),
    "access=private foot=yes": (SHUT, SHUT, BOTH),
    "vehicle=no motorcar=destination": (BOTH, SHUT, BOTH),
    "motor_vehicle:backward=no": (AHEAD, BOTH, BOTH),
    "highway=construction foot=yes": (SHUT, SHUT, SHUT),
}


@pytest.mark.parametrize("mode", range(3))
def test_who_may_go_which_way(tmp_path, mode):
    streets = {way: ([11, 12], tags) for way, tags in enumerate(STREETS, 1)}
    path = extract(tmp_path / "town.osm.pbf", streets)
    table = read_network(path, mode=["drive", "bike", "walk"][mode]).table()
    rows = list(zip(table["link_id"], table["from_node"], table["to_node"], strict=True))
    for way, (tags, allowed) in enumerate(STREETS.items(), 1):
        assert {row[1:] for row in rows if row[0].startswith(f"{way}-")} == allowed[mode], tags


def test_ways_are_cut_at_junctions_and_at_the_edge_of_the_file(tmp_path):
    streets = {
        1: ([11, 12, 13, 14, 99], "lanes=3 lanes:forward=2 maxspeed=50 maxspeed:backward=20mph"),
        2: ([13, -23], "lanes=2 oneway=yes"),
    }
    path = extract(tmp_path / "town.osm", streets, tagged={12: {"highway": "traffic_signals"}})
    with pytest.warns(ul.UlteriorWarning, match="1 way cut short"):
        network = read_network(path)
    lanes = {"1-1": 2, "1-2": 2, "2-1": 2, "1-1:reverse": 1, "1-2:reverse": 1}
    assert by_link(network, "lanes") == lanes
    assert by_link(network, "maxspeed")["1-1:reverse"] == pytest.approx(32.18688)
    assert network.link_attributes["signals"].tolist() == [1, 0, 0, 1, 0]
    np.testing.assert_allclose(
        network.link_attributes["length_m"][:3], [111.26, 55.63, 111.41], 1e-4
    )


def test_restrictions_and_bollards_forbid_turns(tmp_path):
    arms = {1: [12, 22], 2: [21, 22], 3: [32, 22], 4: [22, 23, 24]}  # South, west, north, east.
    rules = [
        ("restriction=no_left_turn except=bicycle", 1, ("n", 22), 2),
        ("restriction=only_straight_on", 2, ("n", 22), 4),
        ("restriction=no_u_turn", 3, ("n", 22), 3),
        ("restriction:hgv=no_right_turn", 1, ("n", 22), 4),
        ("restriction:conditional=no_left_turn@(07:00-09:00)", 3, ("n", 22), 4),
        ("restriction=no_u_turn", 1, ("w", 2), 3),
    ]
    streets = {way: (nodes, "") for way, nodes in arms.items()}
    path = extract(tmp_path / "town.osm.gz", streets, rules, {23: {"barrier": "bollard"}})

    def forbidden(mode):
        network = read_network(path, mode=mode)
        tails, heads = (network.nodes.values[ends].tolist() for ends in network.link_ends(""))
        links = range(len(tails))
        every = {(a, b) for a in links for b in links if heads[a] == tails[b]}
        return {
            (tails[a], heads[a], heads[b]) for a, b in every - {*zip(*network.turns, strict=True)}
        }

    of_all = {(21, 22, 12), (21, 22, 21), (21, 22, 32), (32, 22, 32)}
    with pytest.warns(ul.UlteriorWarning, match=r"1 turn .*some times.*1 turn .*way of a street"):
        found = forbidden("drive"), forbidden("bike")
    assert found[0] == of_all | {(12, 22, 21), (22, 23, 24), (24, 23, 22)}
    assert (found[1], forbidden("walk")) == (of_all, set())
