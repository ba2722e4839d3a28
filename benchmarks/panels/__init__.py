"""MaxEnt IRL beside econirl, imitation and plain NumPy."""
