"""Monte Carlo studies under a known truth."""
