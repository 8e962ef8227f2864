"""From units and tiles to sums: the value, gradient, information and meat."""
