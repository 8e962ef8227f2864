"""The sets of candidates that `select` takes."""
