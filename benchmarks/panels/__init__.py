"""Raw panels with model files: beside xlogit and econirl, and at 10 million rows."""
