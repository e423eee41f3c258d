"""A limit on forgetting, or a `Penalty`, in Lightning's `Trainer`."""

from limpet.integrations.lightning.callback import PenaltyCallback

__all__ = ["PenaltyCallback"]
