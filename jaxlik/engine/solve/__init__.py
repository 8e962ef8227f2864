"""From an objective to a maximum and a verdict."""
