"""What a method is: hooks around the training loop, each with a default."""

# Annotations stay unevaluated, so that listing the methods does not import torch.
from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import limpet

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from limpet.lab.benchmarks.examples import Batch
    from limpet.lab.methods.experience import Experience
    from limpet.lab.settings import Settings


class Method:
    """A way to learn tasks in turn. Override the hooks that yours needs.

    Name it as `module:Class`, or pass the class. Each run makes one, without arguments, and calls:

        estimator, start
        for each task:
            start_task, batches
            for each step: added_loss, after_backward, after_step
            end_task, and after scoring, unless the task is the last, consolidate
        describe, state_bytes

    Example:
        class Shrinking(Method):
            summary = "Keeps the outputs small"

            def added_loss(self, experience, inputs, labels, outputs):
                return self.strength * outputs.square().mean()
    """

    summary: ClassVar[str] = ""
    """What it does, in a line."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings that override the benchmark's protocol."""
    options: Mapping[str, Any] = {}
    """Settings of its own, each with a default or a `pydantic.Field`. In a run, their values."""
    has_strength: ClassVar[bool] = True
    """Without one, a sweep runs it once for all strengths."""
    default_strength: ClassVar[float | None] = None
    replays: ClassVar[bool] = False
    """Its `batches` hold earlier tasks' examples, whose outputs then join the training softmax."""
    rotates: ClassVar[bool] = False
    """Its optimizer steps in the eigenbases of its penalty's Kronecker factors, anew each task."""
    is_ewc: ClassVar[bool] = False
    """Takes the anchors that the benchmark's paper gives to EWC."""
    revision: ClassVar[int] = 0
    """Raise it to invalidate stored runs after a change of results that no edit of its code shows.

    Built-in methods are known by it alone. This class's own counts for every method.
    """

    # The lab sets these before it calls any hook.
    model: nn.Module
    settings: Settings
    strength: float
    generator: torch.Generator
    """For its own draws, so that they leave the order of the batches as it is."""
    optimizer: Callable[[], torch.optim.Optimizer]
    """Gives a `torch.optim` optimizer in the present state, to be read."""
    penalty: limpet.Penalty | None = None
    """Made from `estimator`. The lab adds its gradient in each step, after `after_backward`."""

    @classmethod
    def guess_strength(cls, fisher_strength: float) -> float:
        """For runs that give none, from a good one for the exact Fisher on the same benchmark."""
        if cls.default_strength is not None:
            return cls.default_strength
        return fisher_strength if cls.overrides("estimator") else 1.0

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Raise `ValueError` for settings that it can't run with, before any run starts."""

    @classmethod
    def overrides(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Method, hook)

    def estimator(self) -> limpet.Estimator | None:
        """The curvature of its penalty, if it has one."""
        return None

    def start(self) -> None:
        """Set up its state. The optimizer is made afterwards, from the trainable parameters."""

    def start_task(self, experience: Experience) -> None:
        """Before a task's first step, with the model in training mode."""

    def batches(self, experience: Experience, batches: Iterable[Batch]) -> Iterable[Batch]:
        """The task's batches, given the usual endless ones. One is drawn for each step."""
        return batches

    def added_loss(
        self, experience: Experience, inputs: Tensor, labels: Tensor, outputs: Tensor
    ) -> Tensor | None:
        """A scalar to add to this step's loss. `outputs` are the model's on `inputs`."""
        return None

    def after_backward(self) -> None:
        """While `.grad` holds the gradient of the loss, before the penalty's and any clipping."""

    def after_step(self) -> None:
        """Once the optimizer has moved the weights and cleared the gradients."""

    def end_task(self, experience: Experience) -> None:
        """After a task's last step, and before the model is scored."""

    def consolidate(self, experience: Experience) -> None:
        """Between two tasks: keep what protects this one. By default, add it to the penalty."""
        if self.penalty is None:
            return
        estimator, most = self.penalty.estimator, self.settings.max_examples
        if getattr(estimator, "max_examples", None) == most or type(estimator) is limpet.Identity:
            most = None  # it draws its own subset, or reads no data
        self.penalty.consolidate(
            experience.in_order(self.settings.curvature_batch_size, most),
            forward=experience.forward,
            optimizer=self.optimizer(),
            generator=self.generator,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """All that it has gathered since `start`, besides `penalty`, for a checkpoint.

        A run with a class of your own resumes from the middle only if the class defines this.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take up what `state_dict` gave. It is called before `start_task`, and again after."""

    def describe(self) -> str:
        """How it works, for the record and the report."""
        return self.summary if self.penalty is None else self.penalty.estimator.describe()

    def state_bytes(self) -> int:
        """The bytes that it keeps from earlier tasks. The lab adds those of `penalty`.

        By default, those of the tensors, arrays and modules in its attributes, but for `model`'s.
        """
        from torch import Tensor, nn

        def arrays(value: Any) -> Iterable[Any]:
            value = value.state_dict() if isinstance(value, nn.Module) else value
            value = list(value.values()) if isinstance(value, Mapping) else value
            if isinstance(value, list | tuple | deque):
                return [array for each in value for array in arrays(each)]
            return [value] if hasattr(value, "nbytes") else []

        def address(array: Any) -> int:
            return array.data_ptr() if isinstance(array, Tensor) else id(array)

        held = {address(a): a.nbytes for a in arrays(vars(self))}
        return sum(held[key] for key in held.keys() - set(map(address, arrays(self.model))))
