"""The structures that curvature can have, one file each. Importing one registers its tag."""

from limpet.terms.base import Term
from limpet.terms.curvature import Curvature
from limpet.terms.diagonal import Diagonal
from limpet.terms.kronecker import Kronecker
from limpet.terms.low_rank import LowRank

__all__ = ["Curvature", "Diagonal", "Kronecker", "LowRank", "Term"]
