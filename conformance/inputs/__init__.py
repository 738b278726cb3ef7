"""Input recipes and shape grids."""
