"""How far a model's predictions have moved from those of a reference model."""

from limpet.drift.causal_lm import CausalLM
from limpet.drift.drift import Drift
from limpet.drift.report import Example, KindReport, Report
from limpet.drift.statistics import Estimate

__all__ = ["CausalLM", "Drift", "Estimate", "Example", "KindReport", "Report"]
