"""What every verdict rests on: the rules, the rounding model, comparison, draws, grids and statistics."""
