"""Penalised choice among densities, with bounds on how far the chosen one is from the best in Kullback-Leibler nats."""

from jaxlik.selection.certificate import Certificate
from jaxlik.selection.certify import certify
from jaxlik.selection.choice import Choice, Comparison, allowance, choose
from jaxlik.selection.fixed import losses

__all__ = ["Certificate", "Choice", "Comparison", "allowance", "certify", "choose", "losses"]
