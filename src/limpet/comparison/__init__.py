"""What a tuned model forgot, whatever trained it."""

from limpet.comparison.comparing import compare

__all__ = ["compare"]
