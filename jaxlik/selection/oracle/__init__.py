"""Penalised choice among densities, with bounds on how far the chosen one is from the best in Kullback-Leibler nats."""

from jaxlik.selection.oracle.certificate import Certificate
from jaxlik.selection.oracle.certify import certify
from jaxlik.selection.oracle.choice import Choice, Comparison, allowance, choose
from jaxlik.selection.oracle.fixed import losses

__all__ = ["Certificate", "Choice", "Comparison", "allowance", "certify", "choose", "losses"]
