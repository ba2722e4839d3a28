"""Fits to trips that were seen only here and there, by exact sums over the routes between.

`likelihood` states the model, and `trellis` sums it over the links that each sighting may have been
on. An *observer* says how a route comes to be seen: `sensors` for lists with holes, and
`routes.traces.fixes` for GPS. `fits` and `samples` offer the result to every analysis.
"""
