"""Arrays only: covariances, criteria, tests and allowances."""
