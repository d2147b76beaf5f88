"""A game's potential as the loss that trains a model."""

from jaxdrift.training._loss import PotentialLoss

__all__ = ["PotentialLoss"]
