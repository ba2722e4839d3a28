"""Checkpoints and shards without Ray; and `on_two_nodes.py`, where Ray is fenced in."""

import importlib.util
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ulterior as ul
from benchmarks.cluster.nodes import can_isolate, isolated, quiet_environment
from ulterior.core.progress import watching

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@needs_ray
@pytest.mark.cluster
@pytest.mark.skipif(not can_isolate(), reason="cannot make a network namespace (unshare, ip)")
def test_on_a_real_cluster_of_two_nodes():
    inner = [sys.executable, "-m", "pytest", "-xq", Path(__file__).with_name("on_two_nodes.py")]
    with tempfile.TemporaryDirectory() as home:  # Short, as the paths of Ray's sockets must be.
        # Ray's workers would otherwise give way to whatever other tests are running.
        environment = quiet_environment(Path(home)) | {"RAY_worker_niceness": "0"}
        done = subprocess.run(
            isolated(inner), env=environment, capture_output=True, text=True, timeout=600
        )
    assert done.returncode == 0, done.stdout + done.stderr


@needs_ray
def test_an_address_where_nothing_listens_fails_before_any_work(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        refusal = cli("routes", "fit", "trips.csv", "--features", "length", "--ray", address)
    assert refusal.code == 1
    assert f"No Ray cluster answers at {address}" in refusal.err


@pytest.fixture(scope="module")
def trips():
    city, rng = ul.routes.generate_city(8, seed=0), np.random.default_rng(0)
    model = ul.routes.RouteModel.of(city, {"length_km": -12.0, "u_turn": -2.0})
    return model.sample(*rng.choice(city.links.values, (2, 300)), seed=rng)


def test_an_interrupted_fit_goes_on_from_its_checkpoint(trips, tmp_path):
    def fit(trips=trips):
        return ul.routes.fit(trips, "length_km,u_turn", checkpoint=tmp_path / "progress")

    def interrupt(progress):
        if progress.detail.startswith("step 2,"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), watching(interrupt):
        fit()
    with watching((seen := []).append):
        resumed = fit()
    assert next(p for p in seen if p.task == "Fitting").detail.startswith("step 2,")
    whole = ul.routes.fit(trips, "length_km,u_turn")
    np.testing.assert_allclose(resumed.weights, whole.weights, rtol=1e-7)
    with pytest.raises(ul.InputError, match="other data or settings"):
        fit(trips.select(slice(200)))


def test_ranges_of_a_data_set_hold_each_trip_whole_and_once(trips, tmp_path):
    table = {name: trips.table()[name] for name in ("trip_id", "step", "link_id")}
    order = np.random.default_rng(0).permutation(len(trips.links))
    for part, rows in enumerate(np.array_split(order, 3)):
        ul.io.write_table({k: v[rows] for k, v in table.items()}, tmp_path / f"{part}.parquet")
    shards = [load(trips.network) for load in ul.io.open_trips(tmp_path, trips.network).loaders(4)]
    assert len(shards) == 4
    found = {id_: route for shard in shards for id_, route in zip(shard.ids, shard, strict=True)}
    assert (sum(map(len, shards)), found) == (300, dict(enumerate(trips)))
