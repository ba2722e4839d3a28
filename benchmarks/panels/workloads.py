"""Simulated fleets, whose owners weigh a machine's wear, the price of a new one, and its size."""

import tomllib

import numpy as np

TRUE = {"replace": -2.0, "price": -1.5, "wear": -1.0, "wear_by_size": -1.0}
DISCOUNT = 0.9
INCREMENTS = 0.3, 0.5, 0.2


def model_file(n_wear):
    """Return the model of a fleet, as TOML."""
    return f"""
        discount = {DISCOUNT}
        columns = {{ episode = "machine", step = "month" }}

        [states]
        wear = {{ width = 10, bins = {n_wear}, moves = "increments", reset = "action == 'new'" }}
        price = {{ given = "price" }}
        size = {{ moves = "fixed" }}

        [features]
        replace = "action == 'new'"
        price = {{ new = "price" }}
        wear = {{ keep = "wear / {10 * n_wear}" }}
        wear_by_size = {{ keep = "wear / {10 * n_wear} * size" }}
    """


def model(n_wear):
    return tomllib.loads(model_file(n_wear))


def chances_of_replacing(n_wear, prices, sizes, weights=None, increments=INCREMENTS):
    """Return them by wear, price and size, from soft value iteration on the whole grid."""
    replace, by_price, by_wear, by_size = TRUE.values() if weights is None else weights
    wear, n = np.arange(n_wear), len(prices)
    drift = np.zeros((n, n))
    for change, chance in (-1, 0.25), (0, 0.5), (1, 0.25):
        np.add.at(drift, (np.arange(n), np.clip(np.arange(n) + change, 0, n - 1)), chance)
    values = np.zeros((n_wear, n, len(sizes)))
    for _ in range(300):
        worn = sum(p * values[np.minimum(wear + k, n_wear - 1)] for k, p in enumerate(increments))
        ahead = DISCOUNT * (drift @ worn)
        keep = (wear / n_wear)[:, None, None] * (by_wear + by_size * sizes) + ahead
        new = replace + by_price * prices[:, None] + ahead[0]
        values = np.logaddexp(keep, new)
    return np.exp(new - values)


def fleet(n_machines, n_months, shape=(10, 3, 2), seed=0):
    """Return a panel, as arrays by name, with `shape` bins of wear, prices and sizes."""
    rng = np.random.default_rng(seed)
    prices, sizes = (np.linspace(0, 1, n).round(3) for n in shape[1:])
    chances = chances_of_replacing(shape[0], prices, sizes)
    wear, price, size = (rng.integers(n, size=n_machines) for n in shape)
    rows = np.zeros((3, n_machines, n_months), np.int16)
    for month in range(n_months):
        new = rng.random(n_machines) < chances[wear, price, size]
        rows[:, :, month] = wear, price, new
        wear = np.minimum(wear * ~new + rng.choice(3, n_machines, p=INCREMENTS), shape[0] - 1)
        price = np.clip(price + rng.binomial(2, 0.5, n_machines) - 1, 0, shape[1] - 1)
    wear, price, new = rows.reshape(3, -1)
    return {
        "machine": np.repeat(np.arange(n_machines), n_months),
        "month": np.tile(np.arange(n_months), n_machines),
        "wear": (10 * (wear + 0.99 * rng.random(len(wear)))).round(1),
        "price": prices[price],
        "size": np.repeat(sizes[size], n_months),
        "action": np.array(["keep", "new"])[new],
    }


def offers(n_choices, seed=0):
    """Return one-shot choices among four suppliers, with the columns of the electricity survey."""
    rng, n = np.random.default_rng(seed), 4 * n_choices
    columns = {"pf": rng.integers(5, 10, n), "cl": rng.integers(0, 6, n)}
    columns |= {name: rng.integers(0, 2, n) for name in ("loc", "wk", "tod", "seas")}
    utility = np.column_stack([*columns.values()]) @ [-0.6, -0.1, 1.4, 1, -0.5, -0.8]
    best = (utility + rng.gumbel(size=n)).reshape(-1, 4).argmax(axis=1)
    sets, options = np.divmod(np.arange(n), 4)
    keys = {"id": sets // 10, "chid": sets, "alt": options, "choice": 1 * (options == best[sets])}
    return keys | columns
