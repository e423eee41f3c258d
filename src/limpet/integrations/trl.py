"""TRL's trainers under a limit on forgetting. It is 0.05 unless `max_drift` or `penalty` is given.

Each takes its original's arguments, and those of `PenaltyTrainer`.
"""

from limpet.integrations.extras import from_extra

with from_extra("trl"):
    from trl.trainer import dpo_trainer, grpo_trainer, sft_trainer

    from limpet.integrations.transformers import PenaltyTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]


class SFTTrainer(PenaltyTrainer, sft_trainer.SFTTrainer):
    """TRL's `SFTTrainer` with the arguments of `PenaltyTrainer`, and `max_drift=0.05`."""

    _has_default_limit = True


class DPOTrainer(PenaltyTrainer, dpo_trainer.DPOTrainer):
    """TRL's `DPOTrainer` with the arguments of `PenaltyTrainer`, and `max_drift=0.05`."""

    _has_default_limit = True


class GRPOTrainer(PenaltyTrainer, grpo_trainer.GRPOTrainer):
    """TRL's `GRPOTrainer` with the arguments of `PenaltyTrainer`, and `max_drift=0.05`."""

    _has_default_limit = True
