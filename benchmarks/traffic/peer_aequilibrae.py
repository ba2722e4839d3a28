"""AequilibraE's deterministic equilibrium. Usage: python peer_aequilibrae.py PROBLEM.npz THREADS"""

import json
import os
import sys
import time
import warnings

os.environ["AEQ_SHOW_PROGRESS"] = "FALSE"
warnings.simplefilter("ignore")

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from aequilibrae.matrix import AequilibraeMatrix  # noqa: E402
from aequilibrae.paths import Graph, TrafficAssignment, TrafficClass  # noqa: E402


def solve(problem, threads):
    zones, graph = np.arange(1, len(problem["demand"]) + 1), Graph()
    links = {key: problem[key] for key in ("a_node", "b_node", "time", "capacity", "b", "power")}
    graph.network = pd.DataFrame(links).assign(direction=1, link_id=lambda rows: rows.index + 1)
    graph.network["time"] = graph.network["time"].clip(lower=1e-6)  # It refuses a time of 0.
    graph.prepare_graph(zones)
    graph.set_graph("time")
    graph.set_blocked_centroid_flows(bool(problem["has_centroids"]))
    matrix = AequilibraeMatrix()
    matrix.create_empty(zones=len(zones), matrix_names=["cars"], memory_only=True)
    matrix.index[:], matrix.matrix["cars"][:] = zones, problem["demand"]
    matrix.computational_view(["cars"])
    assignment = TrafficAssignment()
    assignment.set_classes([TrafficClass("cars", graph, matrix)])
    assignment.set_vdf("BPR")
    assignment.set_vdf_parameters({"alpha": "b", "beta": "power"})
    assignment.set_capacity_field("capacity")
    assignment.set_time_field("time")
    assignment.set_algorithm("bfw")
    assignment.max_iter, assignment.rgap_target = 5000, 1e-4
    assignment.set_cores(threads)
    started = time.perf_counter()
    assignment.execute(log_specification=False)
    seconds = time.perf_counter() - started
    flows = assignment.results().sort_index()["PCE_tot"].tolist()
    return {"seconds": seconds, "gap": assignment.report()["rgap"].iloc[-1], "flows": flows}


runs = [solve(dict(np.load(sys.argv[1])), int(sys.argv[2])) for _ in range(2)]
print(json.dumps(min(runs, key=lambda run: run["seconds"])))
