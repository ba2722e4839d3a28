"""GPS traces, and the routes behind them.

`traces` holds the fixes, and `simulation` makes some up. `candidates` finds the links near each.
"""
