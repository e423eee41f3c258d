"""A finished task as the estimators see it: a model, its data and what its outputs mean."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch, count_examples, tensors, to_device
from limpet.data.predictions import Forward, Prediction, predict
from limpet.data.subsets import Reservoir
from limpet.likelihoods import Categorical, Distribution, Likelihood
from limpet.support.precision import agreement_tolerance
from limpet.support.processes import Key, Processes
from limpet.support.progress import Progress
from limpet.task.independence import check_independence
from limpet.task.isolation import isolated
from limpet.weights.parameters import unwrap


@dataclass
class Task:
    model: nn.Module
    parameters: dict[str, Tensor]
    source: Iterable[Batch] | None
    likelihood: Likelihood
    forward: Forward | None
    optimizer: Any
    generator: torch.Generator
    """Private and on the CPU, so that drawing from it disturbs nobody."""
    one_shot: bool
    loader_generators: list[torch.Generator]
    """The data loader's own, with which a shuffled pass can be replayed."""
    processes: Processes
    """`source` is this process's shard. Estimators add up their sums over all of them."""
    widened: bool = False
    """Half-precision inputs become float32, because the model has."""
    progress: Progress = field(default_factory=Progress)
    _independence_checked: bool = False
    _anything_counted: bool = False
    _writes_to_batch: bool | None = None
    _axes: dict[str, int] = field(default_factory=dict)

    def batches(self) -> Iterator[tuple[Batch, int]]:
        """Each batch that has examples, with their number. No examples at all is an error."""
        total = None
        if isinstance(self.source, Sized):
            with suppress(TypeError):  # a DataLoader over a stream has no length after all
                total = len(self.source)
        found = False
        for number, batch in enumerate(() if self.source is None else self.source, start=1):
            self.progress.start_batch(number, total)
            if examples := count_examples(batch):
                found = True
                yield batch, examples
        if not any(self.processes.gather(found)):
            raise ValueError(
                "There is no data: `batches` gave no examples. If it is a generator, it may have "
                "been used up; pass a new one, a list or a DataLoader."
            )

    def subset(self, max_examples: int | None) -> "Task":
        """The task on examples drawn uniformly without replacement, or on all of them."""
        if max_examples is None:
            return self
        reservoir = Reservoir(max_examples, self.generator)
        for batch, _ in self.batches():
            reservoir.offer(batch)
        return replace(self, source=reservoir.batches(self.processes), one_shot=False)

    def total(self, sums: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """This process's sums, added to those of the others."""
        return self.processes.sum(sums, next(iter(self.parameters.values())).device)

    def distribution(self, batch: Batch) -> Distribution:
        """Run the model on a batch."""
        distribution = self.likelihood.bind(self._predict(batch))
        if not distribution.outputs.requires_grad:
            raise cut_off_error()
        if not self._independence_checked and distribution.counted.any():
            self._anything_counted = True
            if len(distribution.outputs) > 1:
                self._independence_checked = True
                self._check_independence(batch, distribution)
        return distribution

    def require_counted_targets(self) -> None:
        if not any(self.processes.gather(self._anything_counted)):
            raise ValueError(
                "Every target is ignored or masked, so there is nothing to measure. Check the "
                "labels, `ignore_index` and the mask."
            )

    def _predict(self, batch: Batch) -> Prediction:
        """Examples are run more than once, so a model that writes to its input gets a copy."""
        device = next(self.model.parameters()).device
        copy = self._writes_to_batch is not False
        moved = to_device(batch, device, copy=copy, widened=self.widened)
        versions = [(tensor, tensor._version) for tensor in tensors(moved)]
        prediction = predict(self.model, moved, self.forward, self._axes)
        written = any(tensor._version != version for tensor, version in versions)
        self._writes_to_batch = self._writes_to_batch or written
        return prediction

    def _check_independence(self, batch: Batch, together: Distribution) -> None:
        dtypes = {together.outputs.dtype} | {value.dtype for value in self.parameters.values()}
        tolerance = max(map(agreement_tolerance, dtypes))
        check_independence(
            lambda part: self.likelihood.bind(self._predict(part)), batch, together, tolerance
        )


def cut_off_error() -> ValueError:
    return ValueError(
        "The outputs are cut off from the autograd graph: they depend on none of the parameters "
        "to measure. Remove .detach() or torch.no_grad() from the forward pass, check "
        "`parameters=`, and in `forward=` use the model that it is given."
    )


def _is_one_batch(batches: Any) -> bool:
    if isinstance(batches, tuple | list) and all(isinstance(part, Tensor) for part in batches):
        return len({part.ndim for part in batches}) > 1  # inputs and labels
    return isinstance(batches, Mapping | str) or (isinstance(batches, Tensor) and batches.ndim <= 2)


@contextmanager
def open_task(
    model: nn.Module,
    parameters: dict[str, Tensor],
    batches: Iterable[Batch] | None,
    processes: Processes,
    *,
    likelihood: Likelihood | None,
    forward: Forward | None,
    optimizer: Any,
    generator: torch.Generator | None,
) -> Iterator[Task]:
    """Check the user's arguments, and keep the model isolated while the task is open."""
    if _is_one_batch(batches) or not isinstance(batches, Iterable | None):
        raise TypeError(
            f"`batches` must be an iterable of batches, but got a {type(batches).__name__}. "
            "Pass a DataLoader, or put a single batch in a list."
        )
    if not isinstance(likelihood, Likelihood | None):
        raise TypeError(
            "`likelihood` must be limpet.Categorical(), limpet.Bernoulli() or limpet.Gaussian(), "
            f"but got {likelihood!r}."
        )
    if forward is not None and not callable(forward):
        raise TypeError(f"`forward` must be a function of (model, batch), but got {forward!r}.")
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"`generator` must be a torch.Generator, but got {generator!r}.")

    generators = [
        getattr(o, "generator", None) for o in (batches, getattr(batches, "sampler", None))
    ]
    model = unwrap(model)
    with isolated(model, parameters.values()):
        device = "cpu" if generator is None else generator.device
        # Processes that were seeded alike must still draw independently.
        seeds = torch.randint(2**62, (processes.size,), generator=generator, device=device)
        processes.require_same(
            {f"the parameter {n!r}": p for n, p in model.named_parameters() if p.requires_grad}
            | {"the likelihood": repr(likelihood or Categorical())},
            "They must hold copies of one model, as under DistributedDataParallel.",
        )
        task = Task(
            model,
            parameters,
            batches,
            likelihood or Categorical(),
            forward,
            optimizer,
            torch.Generator().manual_seed(int(seeds[processes.rank])),
            one_shot=isinstance(batches, Iterator),
            loader_generators=[g for g in generators if isinstance(g, torch.Generator)],
            processes=processes,
            progress=Progress(shown=processes.rank == 0),
        )
        try:
            yield task
        finally:
            task.progress.close()
