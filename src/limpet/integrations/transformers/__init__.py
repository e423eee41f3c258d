"""A limit on forgetting, or a `Penalty`, in Hugging Face's `Trainer`."""

from limpet.integrations.transformers.trainer import PenaltyTrainer
from limpet.text.kinds import own_kinds
from limpet.text.own_text import own_text

__all__ = ["PenaltyTrainer", "own_kinds", "own_text"]
