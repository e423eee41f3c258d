"""A `Penalty`, or a limit on forgetting, in Hugging Face's `Trainer`."""

from limpet.integrations.transformers.trainer import PENALTY_FILE, PenaltyTrainer
from limpet.integrations.transformers.writing import own_text

__all__ = ["PENALTY_FILE", "PenaltyTrainer", "own_text"]
