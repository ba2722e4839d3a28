"""Traffic assignment: a demand, loaded on a network.

`dial` sums over efficient routes, and `equilibrium` finds the flows that congestion leaves as they
are. `assignment` puts them together, and `traffic` asks for skims, turn flows and a link's users.
"""
