"""In fastmm's own environment: `peer_fastmm.py FOLDER TABLES REACH SETTINGS PROCESSES RUNS`.

It reads FOLDER/input.npz, and writes each setting's routes beside it. Only the table and the calls
of `match` are timed: neither the building of its inputs nor the reading of its results is.
"""

import json
import multiprocessing
import sys
import time
from itertools import pairwise
from pathlib import Path

import fastmm
import numpy as np

folder, tables = map(Path, sys.argv[1:3])
reach, settings, n_processes, n_runs = map(json.loads, sys.argv[3:])
given = dict(np.load(folder / "input.npz"))


def pieces_of(start, points):
    # As in UTM: where coordinates are below zero, its search for candidates is far slower.
    pairs = list(map(tuple, (points + 500_000).tolist()))
    return [pairs[low:high] for low, high in pairwise(start.tolist())]


network, lines = fastmm.Network(), pieces_of(given["line_start"], given["line_points"])
for link, (tail, head) in enumerate(zip(given["tails"], given["heads"], strict=True)):
    network.add_edge(link, int(tail), int(head), lines[link])
started = time.perf_counter()
network.finalize()
matcher = fastmm.FastMapMatch(network, fastmm.TransitionMode.SHORTEST, reach, cache_dir=tables)
table_seconds = time.perf_counter() - started
traces = [fastmm.Trajectory.from_xy_tuples(t) for t in pieces_of(given["start"], given["points"])]


def run(job):
    """Return the seconds for every nth trace, and each piece's trace, links and end offsets."""
    first, setting = job
    seconds, pieces = 0.0, []
    ready.wait()
    for trace in range(first, len(traces), n_processes):
        started = time.perf_counter()
        result = matcher.match(traces[trace], **setting)
        seconds += time.perf_counter() - started
        for segments in filter(None, (part.segments for part in result.subtrajectories)):
            edges = [edge.edge_id for segment in segments for edge in segment.edges]
            links = [link for at, link in enumerate(edges) if not at or link != edges[at - 1]]
            ends = (end.offset_from_start_of_edge for end in (segments[0].p0, segments[-1].p1))
            pieces += [(trace, links, *ends)] * bool(links)
    return seconds, pieces


context, times = multiprocessing.get_context("fork"), []
ready = context.Barrier(n_processes)
with context.Pool(n_processes) as pool:
    for number, setting in enumerate(settings):
        times.append(np.inf)
        for _ in range(n_runs):
            shares = pool.map(run, [(first, setting) for first in range(n_processes)], 1)
            times[-1] = min(times[-1], max(seconds for seconds, _ in shares))
        pieces = sorted((piece for _, some in shares for piece in some), key=lambda p: p[0])
        trace, links, first, last = zip(*pieces, strict=True)
        sizes, links = list(map(len, links)), np.concatenate(links)
        np.savez(
            folder / f"{number}.npz", trace=trace, sizes=sizes, links=links, ends=[first, last]
        )
print(json.dumps({"table": table_seconds, "matching": times}))
