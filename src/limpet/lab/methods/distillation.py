"""Learning without Forgetting (Li and Hoiem 2016)."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING

from pydantic import Field

from limpet.lab.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor, nn

    from limpet.lab.methods.experience import Experience


class LearningWithoutForgetting(Method):
    """On the new task's inputs, keep the earlier outputs as the previous network has them.

        added loss = strength · T² · KL(softmax(previous / T) ‖ softmax(present / T))

    It is the mean over the batch and, where the task is known at test time, over earlier heads.
    """

    summary = "Learning without Forgetting: distils the previous network on the new task's inputs"
    options = {"temperature": Field(2.0, gt=0, description="Divides both networks' outputs")}

    def start(self) -> None:
        self._previous: nn.Module | None = None

    def added_loss(
        self, experience: Experience, inputs: Tensor, labels: Tensor, outputs: Tensor
    ) -> Tensor | None:
        if self._previous is None:
            return None
        temperature = self.options["temperature"]
        previous, present = self._previous(inputs) / temperature, outputs / temperature
        divergence = outputs.new_zeros(())
        for head in experience.earlier_heads:
            wanted, found = previous[:, head].log_softmax(1), present[:, head].log_softmax(1)
            divergence = divergence + (wanted.exp() * (wanted - found)).sum()
        terms = len(outputs) * len(experience.earlier_heads)
        return divergence * (self.strength * temperature**2 / terms)

    def consolidate(self, experience: Experience) -> None:
        self._previous = self._copy()

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self._previous is None else self._previous.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if state:
            self._previous = self._copy()
            self._previous.load_state_dict(state)

    def _copy(self) -> nn.Module:
        # Frozen weights never differ between the two networks, so they share them.
        frozen = {id(each): each for each in self.model.parameters() if not each.requires_grad}
        return deepcopy(self.model, frozen).eval().requires_grad_(False)

    def describe(self) -> str:
        return (
            "Learning without Forgetting (Li and Hoiem 2016): the loss gains the strength times T² "
            "times the KL divergence from the previous network to the present one, on the batch's "
            f"inputs and the earlier tasks' outputs, at temperature T = "
            f"{self.options['temperature']:g}."
        )

    def state_bytes(self) -> int:
        if self._previous is None:
            return 0
        shared = set(map(id, self.model.parameters()))
        tensors = [*self._previous.parameters(), *self._previous.buffers()]
        return sum(each.nbytes for each in tensors if id(each) not in shared)
