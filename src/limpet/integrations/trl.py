"""TRL's trainers under a limit on forgetting. It is 0.05 unless `max_drift` or `penalty` is given.

Each takes its original's arguments, and those of `PenaltyTrainer`.
"""

from limpet.integrations.extras import from_extra

with from_extra("trl"):
    import trl

    from limpet.integrations.transformers import PenaltyTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]


class SFTTrainer(PenaltyTrainer, trl.SFTTrainer):
    """TRL's `SFTTrainer` with the arguments of `PenaltyTrainer`, and `max_drift=0.05`."""

    _has_default_limit = True


class DPOTrainer(PenaltyTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer` with the arguments of `PenaltyTrainer`, and `max_drift=0.05`."""

    _has_default_limit = True


class GRPOTrainer(PenaltyTrainer, trl.GRPOTrainer):
    """TRL's `GRPOTrainer` with the arguments of `PenaltyTrainer`, and `max_drift=0.05`."""

    _has_default_limit = True
