"""Experience replay from a reservoir (Chaudhry et al. 2019)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import Field

from limpet.lab.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor

    from limpet.lab.benchmarks.examples import Batch
    from limpet.lab.methods.experience import Experience


class Replay(Method):
    """Each step adds the strength times the loss of a batch drawn from a buffer of old examples.

    The buffer is a reservoir: every training example of the earlier tasks is as likely to be in it.
    """

    summary = "Replays a reservoir of earlier tasks' examples"
    options = {"buffer_size": Field(500, ge=1, description="Examples that are kept")}

    def start(self) -> None:
        self._buffer: Batch | None = None
        self._seen = 0

    def added_loss(
        self, experience: Experience, inputs: Tensor, labels: Tensor, outputs: Tensor
    ) -> Tensor | None:
        if self._buffer is None:
            return None
        old_inputs, old_labels = self._buffer
        rows = old_labels.new_empty(self.settings.batch_size, device="cpu")
        rows.random_(len(old_labels), generator=self.generator)
        return self.strength * experience.loss(self.model(old_inputs[rows]), old_labels[rows])

    def consolidate(self, experience: Experience) -> None:
        import torch

        # A draw from all examples so far. Any even sample of the buffer can stand for the old ones.
        total = self._seen + len(experience.train)
        drawn = torch.randperm(total, generator=self.generator)[: self.options["buffer_size"]]
        new = drawn[drawn >= self._seen] - self._seen
        parts = [experience.train.take(new)] if len(new) else []
        if self._buffer is not None:
            inputs, labels = self._buffer
            kept = torch.randperm(len(labels), generator=self.generator)[: len(drawn) - len(new)]
            parts.append((inputs[kept], labels[kept]))
        all_inputs, all_labels = zip(*parts, strict=True)
        self._buffer, self._seen = (torch.cat(all_inputs), torch.cat(all_labels)), total

    def state_dict(self) -> dict[str, Tensor]:
        if self._buffer is None:
            return {}
        inputs, labels = self._buffer
        return {"inputs": inputs, "labels": labels, "seen": labels.new_tensor(self._seen)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if state:
            self._buffer, self._seen = (state["inputs"], state["labels"]), int(state["seen"])

    def describe(self) -> str:
        return (
            "Experience replay (Chaudhry et al. 2019): the loss gains the strength times the "
            "cross-entropy of a second batch, drawn from a reservoir of at most "
            f"{self.options['buffer_size']:,} examples of the earlier tasks."
        )

    def state_bytes(self) -> int:
        return sum(each.nbytes for each in self._buffer or ())
