"""What `max_drift` does in any trainer: it makes a penalty, drifts and a budget, and runs them."""

import math
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from limpet import Budget, Drift, KroneckerFisher, Penalty
from limpet.distributed.processes import Processes
from limpet.errors import BadValueError, UnsupportedError
from limpet.integrations.old_data import Split
from limpet.support.arguments import check_number

RANK = 32
_MEASURED_TEXTS, _HELD_OUT_TEXTS, _MOST_TAUGHT_TEXTS = 128, 64, 1024
_NEW_EXAMPLES_FOR_AN_OLD = 12
_DRIFT_OPTIONS = ("likelihood", "forward", "whole_batches")


class Guard:
    """Every process holds all the drifts' data, so any one of them can write a checkpoint.

    The caller's penalty is steered alone. One that is made here is joined by distillation.
    """

    def __init__(self, limit: float, *, distils: bool) -> None:
        self.limit = check_number("max_drift", limit, zero=False)
        self.budget: Budget | None = None
        self.pace = 0.5
        self._distils = distils
        self._options: dict[str, Any] = {}
        self._processes = Processes()
        self._finished = False

    def set_batch(self, examples: int, most_at_once: int) -> None:
        """Distillation adds a twelfth to the `examples` that a process reads in a step."""
        self.pace = min(max(examples / _NEW_EXAMPLES_FOR_AN_OLD, 0.25), most_at_once)

    def protect_own_text(
        self,
        penalty: Penalty,
        writer: nn.Module,
        tokenizer: Any,
        *,
        steps: int,
        seed: int,
        group: Any,
    ) -> None:
        """With enough text that a run of `steps` seldom distils on one twice."""
        from limpet.text.own_text import own_text

        processes = Processes(group)
        generator = torch.Generator().manual_seed(seed * processes.size + processes.rank)

        def written(examples: float) -> list[Any]:
            if (share := math.ceil(examples / processes.size)) <= 0:
                return []
            with processes.all_or_none():
                own = own_text(writer, tokenizer, examples=share, generator=generator)
                return [batch for each in processes.gather(own) for batch in each]

        held_out = written(_HELD_OUT_TEXTS)
        measured = taught = written(0 if penalty.tasks and not self._distils else _MEASURED_TEXTS)
        if self._distils:
            taught = taught + written(min(steps * self.pace, _MOST_TAUGHT_TEXTS) - _MEASURED_TEXTS)
        split = Split([] if penalty.tasks else measured, taught, held_out)
        self.protect(penalty, split, {"group": group, "generator": generator})

    def protect(self, penalty: Penalty, split: Split, options: Mapping[str, Any]) -> None:
        """Start measuring from the present weights. `options` are those of `consolidate`."""
        reading = {name: options[name] for name in _DRIFT_OPTIONS if name in options}
        processes, earlier = Processes(options.get("group")), self.budget
        held_out, taught = split.held_out, split.taught
        if earlier is not None and reading == self._options:
            held_out = _mixed(earlier.drift.batches, held_out)
            taught = _mixed(earlier.teacher.batches if earlier.teacher else [], taught)
        elif earlier is not None:
            warnings.warn(
                "This data has another `forward` or `likelihood` than the earlier data. The "
                "penalty holds both, but the limit is kept on this data alone.",
                stacklevel=3,
            )
        with processes.all_or_none():
            drifts = self._drifts(penalty.model, held_out, taught, reading, options)
        if split.measured:
            penalty.consolidate(split.measured[processes.rank :: processes.size], **options)
        self.budget = Budget(penalty, **drifts, limit=self.limit, pace=self.pace)
        self._options, self._processes = reading, processes
        penalty.strength = 0.0

    def restore(
        self, penalty: Penalty, state: Mapping[str, Any], group: Any, options: Any = None
    ) -> None:
        """Go on from a budget's state, without writing or measuring anything."""
        if options is not None:
            self._options = {name: options[name] for name in _DRIFT_OPTIONS if name in options}
        budget = self.budget
        if budget is None or budget.penalty is not penalty:
            drifts = self._drifts(penalty.model, None, None, self._options, {"group": group})
            budget = Budget(penalty, **drifts, limit=self.limit, pace=self.pace)
        budget.load_state_dict(state)
        self.budget, self._processes = budget, Processes(group)

    def loss(self) -> Tensor:
        """Distillation, or a zero without a graph."""
        return torch.zeros(()) if self.budget is None else self.budget.loss()

    def distil(self, scale: float) -> None:
        """Add its gradient, after that of the step's loss has been averaged over the processes."""
        if self.budget is None or not (loss := self.budget.loss()).requires_grad:
            return
        (scale * loss).backward()
        if self._processes.size > 1:  # a GPU's rounding differs, and replicas must not part
            named = self.budget.penalty.model.named_parameters()
            # FSDP has averaged its own, which are of a subclass.
            grads = {name: p.grad for name, p in named if type(p.grad) is Tensor}
            for name, total in self._processes.sum(grads, loss.device).items():
                grads[name].copy_(total / self._processes.size)

    def step(self) -> None:
        self._finished = False
        self._started.step()

    def finish(self, *, again: bool = False) -> None:
        """`again` says that the weights may have changed without a step."""
        if again or not self._finished:
            self._started.finish()
        self._finished = True

    def drift(self) -> float:
        return self._started.drift()

    def logs(self) -> dict[str, float]:
        if self.budget is None:
            return {}
        history = self.budget.history
        return {
            "drift": history[-1].drift if history else 0.0,
            "strength": self.budget.penalty.strength,
        }

    @property
    def _started(self) -> Budget:
        if self.budget is None:
            raise BadValueError("There is no drift yet. Start training, or call `consolidate`.")
        return self.budget

    def _drifts(
        self, model: nn.Module, held_out: Any, taught: Any, reading: Any, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        drift = Drift(model, held_out, group=options.get("group"), **reading)
        return {
            "drift": drift,
            "teacher": Drift(model, taught, **reading) if self._distils else None,
        }


def default_penalty(model: nn.Module) -> Penalty:
    """On the base weights under plain LoRA, and else on whatever trains."""
    adapters = None
    if "peft" in sys.modules:  # or else the model has none of its layers
        from limpet.integrations.peft import lora_adapters

        with suppress(BadValueError, UnsupportedError):
            adapters = lora_adapters if lora_adapters(model) else None
    return Penalty(model, KroneckerFisher("sample", rank=RANK), strength=0.0, adapters=adapters)


def _mixed(earlier: list[Any], later: list[Any]) -> list[Any]:
    """Evenly, so that a few batches in a row stand for all."""
    places = [(i / len(each), batch) for each in (earlier, later) for i, batch in enumerate(each)]
    return [batch for _, batch in sorted(places, key=lambda pair: pair[0])]
