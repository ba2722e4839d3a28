"""When does a depot replace a bus engine? Rust's (1987) data, from the fit to a demand curve.

Usage: python examples/buses.py FOLDER, where FOLDER holds the three tables; see docs/data.md.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib import pyplot

import ulterior as ul

folder = Path(sys.argv[1])
fit = ul.fit_tables(
    folder / "steps.csv",
    transitions=folder / "transitions.csv",
    features=folder / "features.csv",
    discount=0.9999,
)
print(fit.summary(), end="\n\n")

# Does the manager look ahead, or weigh only this month's costs?
myopic = fit.refit(mdp=fit.mdp.replace(discount=0))
print(ul.analyse.likelihood_ratio(myopic, fit).finding(), end="\n\n")

figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
ul.report.plot_choice_rates(fit, "replace", ax=left)
left.set(xlabel="mileage since replacement, in bins of 5,000", ylabel="monthly replacement rate")

# Buses run for ever, so this is the long-run number of engines in twelve months.
yearly = {"scale": {"replacement_cost": "price"}, "steps": 12, "show": "count of replace"}
demand = ul.analyse.sweep(fit, "price", np.linspace(0.5, 1.5, 11), **yearly)
print("price  engines for each bus in a year")
for price, engines in zip(demand["price"], demand["after"], strict=True):
    print(f"{price:5.0%}  {engines:.3f}")
ul.report.plot_curves(demand, ax=right)
right.set(xlabel="price of an engine, relative to today's", ylabel="engines for each bus in a year")
figure.savefig("buses.png")
