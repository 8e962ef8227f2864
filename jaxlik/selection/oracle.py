"""Penalised choice among densities, with bounds on how far the chosen one is from the best in Kullback-Leibler nats."""

from jaxlik.selection.choice import Choice, Comparison, allowance, choose

__all__ = ["Choice", "Comparison", "allowance", "choose"]
