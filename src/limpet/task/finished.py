"""What an estimator is given: a model, its data and what its outputs mean."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from limpet.data import huggingface
from limpet.data.batches import Batch, Whole, count_examples, is_empty
from limpet.data.packing import unpacked
from limpet.data.predictions import Forward, Prediction
from limpet.data.subsets import Reservoir
from limpet.distributed.processes import Key, Processes
from limpet.errors import BadTypeError, BadValueError
from limpet.likelihoods import (
    UNDECLARED,
    Categorical,
    Distribution,
    Likelihood,
    Loss,
    likelihood_of,
)
from limpet.likelihoods.categorical import warn_of_embeddings
from limpet.support.arguments import check_choice
from limpet.task.cutting import Cutting
from limpet.task.independence import Independence
from limpet.task.isolation import isolated
from limpet.task.running import Runner
from limpet.weights.dequantised_proxies import dequantised_proxies
from limpet.weights.parameters import unwrap

_PROGRESS_DELAY = 2


@dataclass
class Task:
    """What an estimator measures: `parameters` by name, and the `model` on `batches()`.

    Example:
        >>> class Inspect(limpet.Estimator):
        ...     def estimate(self, task):
        ...         print(list(task.parameters), sum(count for _, count in task.batches()))
        ...         return limpet.Identity().estimate(task)
        ...     def describe(self):
        ...         return "the identity"
        >>> _ = limpet.importance(torch.nn.Linear(4, 3), [torch.randn(8, 4)], estimator=Inspect())
        ['weight', 'bias'] 8
    """

    model: nn.Module
    parameters: dict[str, Tensor]
    source: Iterable[Batch] | None
    likelihood: Likelihood
    forward: Forward | None
    optimizer: Any
    generator: torch.Generator
    """Private and on the CPU, so that draws do not affect the caller's random state."""
    one_shot: bool
    loader_generators: list[torch.Generator]
    """The data loader's own, with which a shuffled pass can be replayed."""
    processes: Processes
    """`source` is this process's shard. Estimators add up their sums over all of them."""
    _runner: Runner
    _cutting: Cutting
    _checks: "_Checks"
    whole_batches: bool = False
    """The examples of a batch may be coupled on purpose."""
    widened: bool = False
    """Half-precision inputs become float32, because the model has."""
    _anything_counted: bool = False

    def batches(self) -> Iterator[tuple[Batch, int]]:
        """Each batch that has examples, with their number. No examples at all is an error.

        An uncut batch is run to count its examples, and its first `distribution` reuses that run.
        """
        found = False
        for batch in self._read():
            batch = self._cutting.prepare(batch, widened=self.widened)
            if examples := count_examples(batch):
                found = True
                self._checks.batch = batch
                yield batch, examples
                self._checks.independence.run_pending()
                if self._checks.independence.saw_only_single_examples:
                    self._check_pair()
                self._checks.batch = None
            self._runner.clear()
        if not any(self.processes.gather(found)):
            raise BadValueError(
                "There is no data: `batches` gave no examples. If it is a generator, it may have "
                "been used up; pass a new one, a list or a DataLoader."
            )

    def _read(self) -> Iterator[Batch]:
        source, pad = () if self.source is None else self.source, self.forward is None
        hidden = None if self.processes.rank == 0 else True  # None: unless on a terminal
        for batch in tqdm(source, "Curvature", disable=hidden, delay=_PROGRESS_DELAY, leave=False):
            if not is_empty(batch):
                yield from unpacked(batch, pad=pad, together=self.whole_batches)

    def frozen_in_use(self) -> list[str]:
        """The parameters that the outputs depend on, but that neither train nor are measured."""
        sources = self._runner.sources
        used = set().union(*self.processes.gather(sources.parameters if sources else frozenset()))
        return [n for n, p in self.model.named_parameters() if n in used and not p.requires_grad]

    def is_whole(self, batch: Batch) -> bool:
        """Whether a batch from `batches` must not be cut. `batch.rows` then are its examples."""
        return isinstance(batch, Whole)

    def subset(self, max_examples: int | None) -> "Task":
        """The task on examples drawn uniformly without replacement, or on all of them."""
        if max_examples is None:
            return self
        reservoir = Reservoir(max_examples, self.generator)
        self._cutting.sampling = True
        for batch, _ in self.batches():
            reservoir.offer(batch)
        self._cutting.sampling = False
        return replace(self, source=reservoir.batches(self.processes), one_shot=False)

    def total(self, sums: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """This process's sums, added to those of the others."""
        return self.processes.sum(sums, next(iter(self.parameters.values())).device)

    def distribution(self, batch: Batch) -> Distribution:
        """Run the model on a batch."""
        try:
            prediction = self._runner.predict(batch, widened=self.widened)
            distribution = self._bind(prediction)
        except Exception:
            if not self.is_whole(batch) and count_examples(batch) == 1:
                self._check_pair()  # with in-batch negatives, one example has a single logit
            raise
        if not distribution.outputs.requires_grad:
            raise cut_off_error()
        if self.likelihood is UNDECLARED and not self._anything_counted:
            warn_of_embeddings(prediction.outputs)
        self._anything_counted = self._anything_counted or bool(distribution.counted.any())
        if not self.is_whole(batch):
            self._checks.independence.observe(
                batch, prediction, distribution, self._bind, widened=self.widened
            )
            if self._checks.batch is None:
                self._checks.independence.run_pending()
        return distribution

    def require_counted_targets(self) -> None:
        if not any(self.processes.gather(self._anything_counted)):
            raise BadValueError(
                "Every target is ignored or masked, so there is nothing to measure. Check the "
                "labels, `ignore_index` and the mask."
            )

    def _bind(self, prediction: Prediction) -> Distribution:
        self.likelihood = likelihood_of(prediction, self.likelihood, self.generator)
        return self.likelihood.bind(prediction)

    def _check_pair(self) -> None:
        batch = self._checks.batch
        if batch is not None and not self.is_whole(batch) and count_examples(batch) > 1:
            self._checks.independence.check_pair(batch, self._bind, widened=self.widened)


@dataclass
class _Checks:
    """Shared by a task and its subsets."""

    independence: Independence
    batch: Batch | None = None
    """The one that is being measured."""


def cut_off_error() -> ValueError:
    return BadValueError(
        "The outputs are cut off from the autograd graph: they depend on none of the parameters "
        "to measure. Remove .detach() or torch.no_grad() from the forward pass, check "
        "`parameters=`, and in `forward=` use the model that it is given."
    )


def _is_one_batch(batches: Any) -> bool:
    if isinstance(batches, tuple | list) and all(isinstance(part, Tensor) for part in batches):
        return len({part.ndim for part in batches}) > 1  # inputs and labels
    return isinstance(batches, Mapping | str) or (isinstance(batches, Tensor) and batches.ndim <= 2)


def check_data_arguments(batches: Any, likelihood: Any, forward: Any) -> None:
    if _is_one_batch(batches) or not isinstance(batches, Iterable | None):
        raise BadTypeError(
            f"`batches` must be an iterable of batches, but got a {type(batches).__name__}. "
            "Pass a DataLoader, or put a single batch in a list."
        )
    if not isinstance(likelihood, Likelihood | None):
        raise BadTypeError(
            "`likelihood` must be limpet.Categorical(), limpet.Bernoulli(), limpet.Gaussian() or "
            f"limpet.Loss(), but got {likelihood!r}."
        )
    if forward is not None and not callable(forward):
        raise BadTypeError(f"`forward` must be a function of (model, batch), but got {forward!r}.")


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
    whole_batches: bool = False,
) -> Iterator[Task]:
    """Check the user's arguments, and keep the model isolated while the task is open."""
    check_data_arguments(batches, likelihood, forward)
    if not isinstance(generator, torch.Generator | None):
        raise BadTypeError(f"`generator` must be a torch.Generator, but got {generator!r}.")
    check_choice("whole_batches", whole_batches, [False, True])

    generators = [
        getattr(o, "generator", None) for o in (batches, getattr(batches, "sampler", None))
    ]
    model = unwrap(model)
    with ExitStack() as stack:
        proxies = stack.enter_context(dequantised_proxies(model))
        parameters = {name: proxies.get(value, value) for name, value in parameters.items()}
        stack.enter_context(isolated(model, parameters.values(), whole_batches=whole_batches))
        device = "cpu" if generator is None else generator.device
        # Processes that were seeded alike must still draw independently.
        seeds = torch.randint(2**62, (processes.size,), generator=generator, device=device)
        processes.require_same(
            {f"the parameter {n!r}": p for n, p in model.named_parameters() if p.requires_grad}
            | {"the likelihood": repr(likelihood or Categorical())},
            "They must hold copies of one model, as under DistributedDataParallel.",
        )
        if forward is None:
            huggingface.shifts_labels(model)  # which may run it, so before any hook records
        runner = Runner(model, forward, losses=isinstance(likelihood, Loss), measured=parameters)
        task = Task(
            model,
            parameters,
            batches,
            likelihood or UNDECLARED,
            forward,
            optimizer,
            torch.Generator().manual_seed(int(seeds[processes.rank])),
            one_shot=isinstance(batches, Iterator),
            loader_generators=[g for g in generators if isinstance(g, torch.Generator)],
            processes=processes,
            _runner=runner,
            _cutting=Cutting(runner, whole_batches=whole_batches),
            _checks=_Checks(Independence(runner)),
            whole_batches=whole_batches,
        )
        yield task
        task._checks.independence.run_pending()
