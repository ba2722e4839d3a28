"""Every job that takes a network, or a fit to trips on one."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from benchmarks.shapes.clock import Clock
from ulterior import analyse, io, report, routes

WEIGHTS = {"length_km": -12.0, "left_turn": -0.8, "u_turn": -3.0}


def city(timed: Clock, size: float) -> None:
    """5,000 links and 500 trips, each to a destination of its own."""
    network = timed.needed(routes.generate_city, round(39 * size**0.5), kept=0.85, seed=0)
    rng, folder, truth = (
        np.random.default_rng(0),
        timed.folder,
        routes.RouteModel.of(network, WEIGHTS),
    )
    ends = rng.choice(network.links.values, (2, round(500 * size)))
    trips = timed.needed(truth.sample, *ends, seed=0)
    trips = replace(trips, columns={"half": trips.ids % 2})
    fit = timed.needed(routes.fit, trips, list(WEIGHTS))
    model, begun = fit.model, trips.select(slice(20))
    timed(routes.link_lines, network, "A map")
    timed(model.log_probabilities, trips)
    timed(model.score, trips)
    timed(model.likely_routes, *ends, 3)
    timed(model.flows, fit.demand)
    timed(model.destination_probabilities, begun)
    timed(analyse.what_if, fit, close=network.links[0], note="on trips")
    timed(report.plot_flows, fit, ax=Figure().add_subplot())
    timed(io.write_geojson, network, folder / "links.geojson")

    tables = {"links": network.table(), "nodes": network.node_table(), "trips": trips.table()}
    tables["begun"], tables["goals"] = begun.table(), {"destination_link": ends[1]}
    tables["pairs"] = {"origin_link": ends[0], "destination_link": ends[1]}
    tables["changes"] = {name: tables["links"][name] for name in ("link_id", "length_km")}
    files = {name: folder / f"{name}.csv" for name in tables}
    for name, table in tables.items():
        io.write_table(table, files[name])
    io.write_table(tables["trips"], folder / "trips.parquet")
    timed(io.read_network, files["links"], nodes=files["nodes"])
    timed(io.read_trips, files["trips"], network)
    timed(io.open_trips, folder / "trips.parquet", network)
    timed(io.read_demand, files["pairs"], network)
    timed(io.read_destinations, files["goals"], network)
    timed(io.read_changes, files["changes"], network)

    saved, given = folder / "fit", ["--links", files["links"], "--nodes", files["nodes"]]
    given += ["--features", ",".join(WEIGHTS), "--group", "half", "--out", saved]
    timed.command("routes fit", files["trips"], *given, needed=True)
    timed.command("routes score", saved, files["trips"])
    timed.command("routes likely", saved, files["pairs"], "--out", folder / "likely.csv")
    timed.command("routes sample", saved, files["pairs"], "--out", folder / "drawn.geojson")
    timed.command("routes flows", saved, files["pairs"], "--json")
    timed.command("routes destinations", saved, files["begun"])
    timed.command("check", saved)
    timed.command("bootstrap", saved, "--replicates", 5)
    timed.command("groups", saved, "half")
    timed.command("classes", saved)
    timed.command("random", saved, "--vary", "left_turn")
    timed.command("drift", saved, "--along", "half")
    timed.command("report", saved, "--out", folder / "page.html")


def richer(timed: Clock, size: float) -> None:
    """The same city, with travellers who differ, link size, or nests; 100 trips."""
    network = routes.generate_city(round(39 * size**0.5), kept=0.85, seed=0)
    rng, count = np.random.default_rng(0), 100  # The work is links × trips.
    ends = rng.choice(network.links.values, (2, count))
    people = {"income": rng.uniform(0.5, 1.5, count), "hour": rng.integers(24, size=count)}
    terms = {"length_km*(hour > 15)": -3.0, "length_km*income": -3.0, "link_size": -0.3}
    for term, weight in (terms | {"exits [nest]": -0.05}).items():
        truth = routes.RouteModel.of(network, WEIGHTS | {term: weight}, columns=people)
        trips = timed.needed(truth.sample, *ends, columns=people, seed=0, note=term)
        names, nest = truth.features.rewarded, "exits" * bool(truth.features.n_nests)
        fit = timed.needed(routes.fit, trips, names, nest=nest, note=term)
        timed(fit.model.score, trips, note=term)
        timed(analyse.what_if, fit, close=network.links[0], note=term)


def incomes(timed: Clock, size: float) -> None:
    """The same city and 2,000 trips, each with an income of its own."""
    network = routes.generate_city(round(39 * size**0.5), kept=0.85, seed=0)
    rng, weights = np.random.default_rng(0), WEIGHTS | {"length_km*income": -3.0}
    ends = rng.choice(network.links.values, (2, round(2000 * size)))
    # Routes are drawn at rounded incomes, since each exact one would take a solve of its own.
    rounded = {"income": (income := rng.uniform(0.5, 1.5, ends.shape[1])).round(1)}
    truth = routes.RouteModel.of(network, weights, columns=rounded)
    trips = replace(truth.sample(*ends, columns=rounded, seed=0), columns={"income": income})
    fit = timed.needed(routes.fit, trips, list(weights), note="an income each")
    timed(routes.assign, fit, note="an income each")
