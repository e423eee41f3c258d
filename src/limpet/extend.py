"""What it takes to write an estimator, a structure of curvature or a likelihood of your own."""

from limpet.checks.estimators import check_estimator
from limpet.checks.terms import check_term
from limpet.data.predictions import Prediction
from limpet.distributed.fsdp import is_sharded
from limpet.distributed.gathering import whole_weights
from limpet.estimators.base import Estimator
from limpet.gradients.examples import ExampleGradients, example_gradients
from limpet.likelihoods import Distribution, Likelihood
from limpet.task import Task
from limpet.terms import Curvature, Diagonal, Kronecker, LowRank, Term
from limpet.weights.changes import Thin

__all__ = [
    "Curvature",
    "Diagonal",
    "Distribution",
    "Estimator",
    "ExampleGradients",
    "Kronecker",
    "Likelihood",
    "LowRank",
    "Prediction",
    "Task",
    "Term",
    "Thin",
    "check_estimator",
    "check_term",
    "example_gradients",
    "is_sharded",
    "whole_weights",
]
