"""Raw panels with model files: beside econirl, and at 10 million rows."""
