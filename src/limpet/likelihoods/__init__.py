"""What the outputs mean, and so which vectors are sent backward from them."""

from limpet.likelihoods.base import Distribution, Likelihood
from limpet.likelihoods.categorical import Categorical
from limpet.likelihoods.elementwise import Bernoulli, Gaussian
from limpet.likelihoods.loss import Loss
from limpet.likelihoods.returned import UNDECLARED, bind, likelihood_of
from limpet.likelihoods.similarities import Similarities

__all__ = [
    "UNDECLARED",
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Gaussian",
    "Likelihood",
    "Loss",
    "Similarities",
    "bind",
    "likelihood_of",
]
