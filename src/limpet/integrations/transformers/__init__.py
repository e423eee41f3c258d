"""A `Penalty`, or a limit on forgetting, in Hugging Face's `Trainer`."""

from limpet.integrations.transformers.trainer import BUDGET_FILE, PENALTY_FILE, PenaltyTrainer
from limpet.text.kinds import own_kinds
from limpet.text.own_text import own_text

__all__ = ["BUDGET_FILE", "PENALTY_FILE", "PenaltyTrainer", "own_kinds", "own_text"]
