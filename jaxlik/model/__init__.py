"""What a user declares: parameters, densities, models, families and wrappers."""
