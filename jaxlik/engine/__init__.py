"""Arrays only: special functions, derivatives, the solver and its diagnosis, blocks and devices."""
