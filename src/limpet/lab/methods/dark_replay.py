"""DER++ (Buzzega et al. 2020)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pydantic import Field

from limpet.lab.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor

    from limpet.lab.methods.experience import Experience


class DarkReplay(Method):
    """A reservoir keeps inputs x with their labels y, and the logits z that they had in training.

        added loss = strength · (alpha · mean((f(x) − z)²) + beta · cross-entropy(f(x'), y'))

    Each step draws the two batches x and x' from it, and then offers it the step's own examples.
    """

    summary = "DER++: replays a reservoir of examples against their stored logits and labels"
    options = {
        "buffer_size": Field(500, ge=1, description="Examples that are kept"),
        "alpha": Field(0.5, ge=0, description="Weight of the squared error to the stored logits"),
        "beta": Field(0.5, ge=0, description="Weight of the cross-entropy on the stored labels"),
    }

    def start(self) -> None:
        self._buffer: dict[str, Tensor] = {}
        self._seen = 0

    def added_loss(
        self, experience: Experience, inputs: Tensor, labels: Tensor, outputs: Tensor
    ) -> Tensor | None:
        loss = self._replay_loss(experience) if self._seen else None
        self._offer({"inputs": inputs, "labels": labels, "logits": outputs.detach()})
        return loss

    def _replay_loss(self, experience: Experience) -> Tensor:
        import torch

        held = min(self._seen, self.options["buffer_size"])
        rows = torch.randint(held, (2, self.settings.batch_size), generator=self.generator)
        first, second = self.model(self._buffer["inputs"][rows.flatten()]).chunk(2)
        error = torch.nn.functional.mse_loss(first, self._buffer["logits"][rows[0]])
        entropy = experience.loss(second, self._buffer["labels"][rows[1]])
        loss: Tensor = self.options["alpha"] * error + self.options["beta"] * entropy
        return self.strength * loss

    def _offer(self, batch: Mapping[str, Tensor]) -> None:
        """Vitter's algorithm R: the n-th example takes a random one of n slots, if that exists."""
        import torch

        size, count = self.options["buffer_size"], len(batch["labels"])
        numbers = self._seen + torch.arange(count)
        draws = torch.rand(count, generator=self.generator, dtype=torch.float64) * (numbers + 1)
        slots = numbers.where(numbers < size, draws.long()).tolist()
        rows = {slot: row for row, slot in enumerate(slots) if slot < size}  # the last one stays
        self._seen += count
        for key, values in batch.items() if rows else ():
            if key not in self._buffer:
                self._buffer[key] = values.new_zeros(size, *values.shape[1:])
            self._buffer[key][list(rows)] = values[list(rows.values())]

    def state_dict(self) -> dict[str, Tensor]:
        import torch

        return {**self._buffer, "seen": torch.tensor(self._seen)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._buffer = dict(state)
        self._seen = int(self._buffer.pop("seen"))

    def describe(self) -> str:
        return (
            "DER++ (Buzzega et al. 2020): the loss gains the strength times {alpha:g} times the "
            "mean squared error to stored logits and {beta:g} times the cross-entropy on stored "
            "labels, on two batches from a reservoir of {buffer_size:,} examples."
        ).format(**self.options)

    def state_bytes(self) -> int:
        return sum(each.nbytes for each in self._buffer.values())
