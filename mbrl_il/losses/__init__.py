"""Losses for a model. Each returns one number a row, and none is tied to a kind of model."""

from mbrl_il.losses.advantage import AdvantageSurrogate, FirstOrderAdvantage, SquaredAdvantage
from mbrl_il.losses.base import ModelLoss, WeightedSum
from mbrl_il.losses.distribution import L1, Likelihood
from mbrl_il.losses.prediction import Prediction

__all__ = [
    "L1",
    "AdvantageSurrogate",
    "FirstOrderAdvantage",
    "Likelihood",
    "ModelLoss",
    "Prediction",
    "SquaredAdvantage",
    "WeightedSum",
]
