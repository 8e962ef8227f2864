"""Candidate sets, ranking, comparison and oracle bounds."""
