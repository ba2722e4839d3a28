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

# Buses run for ever, so an action's share is its long-run rate: here, for each month.
prices = np.linspace(0.5, 1.5, 11)
changes = [ul.analyse.what_if(fit, scale={"replacement_cost": price}) for price in prices]
row = list(changes[0]["quantity"]).index("share of replace")
after, low, high = (
    12 * np.array([change[column][row] for change in changes])
    for column in ("after", "after_low_95", "after_high_95")
)
print("price  engines for each bus in a year")
for price, engines in zip(prices, after, strict=True):
    print(f"{price:5.0%}  {engines:.3f}")
right.plot(prices, after)
right.fill_between(prices, low, high, alpha=0.25)
right.set(xlabel="price of an engine, relative to today's", ylabel="engines for each bus in a year")
right.spines[["top", "right"]].set_visible(False)
figure.savefig("buses.png")
