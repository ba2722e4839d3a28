"""Threads, forks, a read-only install, a cap on memory, and Ctrl-C."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from worlds import grid

import ulterior as ul


def python(script, **options):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def several_jobs(mdp, shown, trips):
    features = np.random.default_rng(0).random((mdp.n_states, 3))
    fit = ul.maxent_irl(mdp, features, shown)
    best = ul.solve(fit.mdp.replace(horizon=None, discount=0.9))
    return np.r_[fit.weights, best.values[:3], ul.routes.fit(trips, "length_km").weights]


@pytest.fixture(scope="module")
def inputs():
    mdp, city = ul.MDP(grid(24), horizon=80), ul.routes.generate_city(25, seed=0)
    model = ul.routes.RouteModel.of(city, {"length_km": -15.0})
    ends = np.random.default_rng(0).choice(city.links.values, (2, 500))
    return mdp, ul.simulate(mdp, np.full((576, 4), 0.25), 50, seed=0), model.sample(*ends, seed=0)


def test_threads_that_share_inputs_get_the_same_answers(inputs):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: several_jobs(*inputs), range(4)))
    np.testing.assert_allclose(found, [several_jobs(*inputs)] * 4, rtol=1e-9)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_same_answers(inputs):
    expected = several_jobs(*inputs)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_allclose(pool.apply_async(several_jobs, inputs).get(120), expected, 1e-9)


def test_an_install_with_nowhere_to_cache_still_works(tmp_path):
    copy = tmp_path / "ulterior"
    shutil.copytree(Path(ul.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind root, but nobody can make a folder where a file stands.
    for folder in [path.parent for path in copy.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    nowhere = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(copy / "__pycache__")
    )
    script = (
        "import ulterior as u; print(u.__file__, u.solve(u.MDP([[[1]]], [1], discount=0.5)).values)"
    )
    done = python(script, cwd=tmp_path, env=os.environ | nowhere)
    assert done.stdout.split() == [str(copy / "__init__.py"), "[2.]"], done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is read on Linux")
@pytest.mark.parametrize(
    "job",
    [
        "ul.occupancy(chain, np.full((n, 2), 0.5), 'per-step')",
        "ul.solve(chain)",
        "ul.simulate(chain, np.full((n, 2), 0.5), 10**6)",
        "ul.maxent_irl(chain.replace(horizon=10**9), np.ones((n, 1)), shown)",
    ],
)
def test_a_job_beyond_a_cap_on_memory_is_refused_with_the_estimate(job):
    done = python(
        "import numpy as np, psutil, resource, ulterior as ul; from scipy import sparse\n"
        "n, shown = 10**5, ul.Demonstrations([[0]], [[0]])\n"
        "moves = sparse.csr_array((np.ones(2 * n), np.arange(2 * n) // 2, range(2 * n + 1)))\n"
        "chain = ul.MDP(moves, horizon=10**5); ul.solve, ul.maxent_irl\n"
        "cap = psutil.Process().memory_info().vms + 2 * 10**9\n"
        f"resource.setrlimit(resource.RLIMIT_AS, (cap, cap)); {job}"
    )
    assert "GB of memory, and" in done.stderr.splitlines()[-1]


def test_ctrl_c_stops_a_long_fit_cleanly(demo, tmp_path, eager_to_log):
    tables = [f"--{name}={demo / name}.csv" for name in ("transitions", "features")]
    options = [
        "--horizon=100000",
        "--terminal=r0c11",
        "--solver=gradient",
        "--out",
        tmp_path / "fit",
    ]
    command = [*eager_to_log, "fit", demo / "steps.csv", *tables, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("ulterior: Interrupted.\n")
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])
