"""The likelihood of an embedding's neighbours."""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from limpet.data.predictions import Prediction
from limpet.errors import BadValueError
from limpet.likelihoods.base import Distribution, Likelihood
from limpet.likelihoods.categorical import Softmax
from limpet.support.arguments import check_number
from limpet.support.precision import widen


@dataclass(frozen=True)
class Similarities(Likelihood):
    """Outputs are embeddings, and each predicts which of the others is its neighbour.

        p(j | i) = softmax over j ≠ i of scale · cos(e_i, e_j)

    Outputs are (examples, dimensions), or (examples, texts, dimensions) as for pairs. Turning or
    negating all embeddings alike changes nothing: to hold the vectors themselves, as an index that
    is not rebuilt needs, use `Gaussian`. `Drift` compares 32 examples at a time, and takes this
    likelihood by default for an embedding model. `Penalty.consolidate` needs `whole_batches=True`.

    Args:
        scale: The inverse temperature.

    Example:
        >>> model = torch.nn.Linear(4, 8, bias=False)
        >>> drift = limpet.Drift(model, [torch.randn(32, 4)], likelihood=limpet.Similarities())
        >>> _ = model.weight.data.neg_()
        >>> drift()
        0.0

    Reference: Fang et al., "SEED: self-supervised distillation for visual representation", 2021.
    """

    scale: float = 20.0

    def __post_init__(self) -> None:
        check_number("scale", self.scale, zero=False)

    def bind(self, prediction: Prediction) -> Distribution:
        outputs = prediction.outputs
        if outputs.ndim < 2 or (count := outputs.shape[:-1].numel()) < 3:
            raise BadValueError(
                "Similarities need three embeddings or more, but the outputs have the shape "
                f"{tuple(outputs.shape)}. Give more examples, and to `Penalty.consolidate` also "
                "`whole_batches=True`."
            )
        vectors = F.normalize(widen(outputs).flatten(0, -2), dim=-1)
        itself = torch.eye(count, dtype=torch.bool, device=outputs.device)
        scores = (self.scale * vectors @ vectors.T).masked_fill(itself, -torch.inf)
        scores = scores.view(len(outputs), -1, count)
        return Softmax(Prediction(scores, None, prediction.mask, prediction.input_masks), 2, -100)
