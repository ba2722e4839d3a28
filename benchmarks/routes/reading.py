"""Reading large traces and maps, all simulated: `python -m benchmarks.routes.reading`."""

import tempfile
from functools import partial
from pathlib import Path

import duckdb
import geopandas
import numpy as np
import osmium
import shapely

import ulterior as ul
from benchmarks.harness import best_time, run_cases, seconds

FIXES = """SELECT i // 100 AS trip_id,
    round(random() / 50, 6) AS x, round(random() / 50, 6) AS y,
    TIMESTAMPTZ '2026-03-21 00:00Z' + to_seconds(i // 100 + i % 100 * 10) AS t
    FROM range(10_000_000) r(i)"""
TIMES = {
    "unix.csv": "epoch(t)::BIGINT",
    "iso.csv": "strftime(t, '%Y-%m-%dT%H:%M:%S+02:00')",
    "day_first.csv": "strftime(t, '%d/%m/%Y %H:%M:%S')",
    "fixes.parquet": "t",
}


def traces() -> None:
    city = ul.routes.generate_city(20, seed=0)
    for name, time in TIMES.items():
        with tempfile.TemporaryDirectory() as folder:
            rows = f"SELECT trip_id, {time} AS time, x AS lon, y AS lat FROM ({FIXES})"
            duckdb.execute(f"COPY ({rows}) TO ?", [path := f"{folder}/{name}"])
            taken, read = best_time(partial(ul.io.read_traces, path, city), 1, warm=False)
            print(f"{name}, {len(read.points):,} fixes: {seconds(taken)}", flush=True)


def maps() -> None:
    """Two-way streets with a bend each, and no node ids."""
    city = ul.routes.generate_city(330, seed=0)
    ends = np.array(city.link_ends("A map"))[:, city.tails < city.heads]
    points = np.vstack([city.coordinates, city.coordinates[ends].mean(axis=0) + 1e-5])
    ways = np.column_stack([ends[0], len(city.nodes) + np.arange(ends.shape[1]), ends[1]])
    tags = {"highway": "residential", "oneway": "no", "lanes": "2", "maxspeed": "30 mph"}
    frame = geopandas.GeoDataFrame(geometry=shapely.linestrings(points[ways]), crs=4326)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"city.{suffix}") for suffix in ("shp", "gpkg", "geojson", "osm.pbf")]
        for path in paths[:-1]:
            frame.assign(**tags).to_crs(32631).to_file(path)
        with osmium.SimpleWriter(str(paths[-1])) as writer:
            for node, place in enumerate(points.tolist(), 1):
                writer.add_node(osmium.osm.mutable.Node(id=node, location=place))
            for way, nodes in enumerate((ways + 1).tolist(), 1):
                writer.add_way(osmium.osm.mutable.Way(id=way, nodes=nodes, tags=tags))
        for path in paths:
            taken, read = best_time(partial(ul.io.read_network, path), 1, warm=False)
            print(f"{path.name}, {len(read.links):,} links: {seconds(taken)}", flush=True)


if __name__ == "__main__":
    run_cases([traces, maps])
