"""What the outputs mean, and so which vectors are sent backward from them."""

from limpet.likelihoods.base import Distribution, Likelihood
from limpet.likelihoods.categorical import Categorical
from limpet.likelihoods.elementwise import Bernoulli, Gaussian

__all__ = ["Bernoulli", "Categorical", "Distribution", "Gaussian", "Likelihood"]
