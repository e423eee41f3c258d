"""Several limits at once, in any training loop."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch
from limpet.distributed.fsdp import processes_of
from limpet.distributed.processes import Processes
from limpet.distributed.replicas import broadcast_weights
from limpet.drift import Report
from limpet.errors import BadTypeError, BadValueError, MismatchError
from limpet.limit import checkpoint, sampling
from limpet.limit.anchor import Anchor, Checksums, checksums, first_difference
from limpet.limit.budget import Budget
from limpet.limit.caching import new_drift
from limpet.limit.keep import Keep, as_kinds
from limpet.limit.kind import Kind, pace, probe, recorded, require_precision
from limpet.limit.notes import cost_notes
from limpet.limit.projection import Projection
from limpet.limit.pull_back import average_unsharded_gradients, measure, pull_back
from limpet.penalty import Penalty
from limpet.support.arguments import check_count, check_number
from limpet.support.autocast import autocast_forward
from limpet.weights.parameters import require_module
from limpet.weights.statistics import freeze_statistics

_LOG = logging.getLogger("limpet")
_RECORDING = "Recording the reference model's predictions for %r"
_KEEP_OPTIONS = ("likelihood", "forward", "whole_batches")
_SMALL_MOVE = 0.1
_FIRST_FOR_EXAMPLES = 3.0  # which mostly lie nearer the new task than a model's own text does


class DriftLimit:
    """Keeps a model within a limit of its reference on each kind of input, while it trains.

        minimise the loss, subject to KL_k(reference ‖ model) ≤ max_drift_k for every kind k

    Each kind has a `Budget`, whose Lagrange multiplier weighs distillation on some of the kind's
    examples. Others are set aside and never trained on, and `finish` makes sure of the limit on
    those. Batch norm's running statistics stand still until then.

    Args:
        model: Any module. Create the limit before the first step.
        keep: Batches or a `Keep` for each kind, by name. Up to 4,096 examples of each are used.
        max_drift: In nats a prediction, for the kinds that have no limit of their own.
        new: Batches of the new task. The first few let `finish` spare that task, if it has to move
            the weights far back.
        penalty: A `Penalty` to keep the limit with, in place of distillation. If it holds no
            task yet, it is consolidated on the kinds.
        group: A process group. Every process makes every call, and the first one's examples are
            shared out. A sharded model, or one under `DistributedDataParallel`, brings its own.
        steps: The planned optimizer steps. A run of fewer than 64 gets faster feedback.
        batch_size: The examples that a process reads in a step. Distillation's follow from it.
        autocast: The dtype of training's autocast, in which the model is then measured too.
        seed: For the penalty's random draws.

    Example:
        >>> model, old = torch.nn.Linear(4, 3), torch.randn(256, 4).split(32)
        >>> optimizer = torch.optim.Adam(model.parameters(), 0.01)
        >>> limit = limpet.DriftLimit(model, {"old": old}, max_drift=0.05)
        >>> for step in range(10):
        ...     optimizer.zero_grad()
        ...     model(torch.ones(4))[0].backward()
        ...     limit.backward()
        ...     optimizer.step()
        ...     limit.step()
        >>> limit.finish().within_limit
        True

    Reference: Li and Hoiem, "Learning without forgetting", 2016, for the distillation.
    """

    def __init__(
        self,
        model: nn.Module,
        keep: Any,
        max_drift: float = 0.05,
        *,
        new: Iterable[Batch] | None = None,
        penalty: Penalty | None = None,
        group: Any = None,
        steps: int | None = None,
        batch_size: int | None = None,
        autocast: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        require_module(model)
        if not isinstance(penalty, Penalty | None):
            raise BadTypeError(f"`penalty` must be a limpet.Penalty, but got {penalty!r}.")
        self.model, self.penalty = model, penalty
        self.max_drift = check_number("max_drift", max_drift, zero=False)
        self._new = sampling.first_batches(new)
        if batch_size is None and self._new:
            batch_size = sampling.examples_in(self._new[0])
        self._batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        device = next(model.parameters()).device.type
        if autocast is None and torch.is_autocast_enabled(device):
            autocast = torch.get_autocast_dtype(device)
        self._group, self._autocast, self._seed, self._steps = group, autocast, seed, steps
        self._kinds: dict[str, Kind] = {}
        self._frozen: ExitStack | None = None
        self._finished: tuple[tuple[Checksums, float], Report] | None = None
        self._expected: Checksums | None = None
        self._penalty_was_empty = penalty is not None and not penalty.tasks
        broadcast_weights(model, self._processes)
        self._anchor = Anchor(model)
        for name, kind in as_kinds(keep).items():
            self._add(name, kind, {}, consolidates=self._penalty_was_empty)

    @property
    def kinds(self) -> list[str]:
        """Their names."""
        return list(self._kinds)

    @property
    def budgets(self) -> dict[str, Budget]:
        """Each kind's, with its `history` and `multiplier`."""
        return {name: kind.budget for name, kind in self._kinds.items()}

    def add(self, name: str, keep: Any, **options: Any) -> None:
        """Another kind, compared with the present weights. `options` are those of `consolidate`."""
        (kind,) = as_kinds({name: keep}).values()
        self._add(name, kind, options, consolidates=kind.private or self._penalty_was_empty)

    def backward(self, scale: float = 1.0) -> None:
        """Add the limit's gradient to `.grad`, once an optimizer step and before clipping.

        Call it after the loss's backward pass. Under loss scaling, call it after `unscale_`, or
        pass the scale.
        """
        budgets, distilled = self._before_step(), False
        with self._mixed_precision(), torch.enable_grad():
            for budget in budgets:  # one graph at a time
                if (loss := budget.loss()).requires_grad:
                    (scale * loss).backward()
                    distilled = True
        if distilled:
            average_unsharded_gradients(self.model, budgets[0].processes)
        if self.penalty is not None:
            self.penalty.backward(scale)

    def loss(self) -> Tensor:
        """A term to add to one loss of each step, in place of `backward`, as DeepSpeed needs."""
        budgets = self._before_step()
        with self._mixed_precision():
            total = sum((budget.loss() for budget in budgets), torch.zeros(()))
        return total if self.penalty is None else total + self.penalty()

    def step(self) -> None:
        """Call it after each `optimizer.step()`. Now and then it measures a kind's drift."""
        with self._mixed_precision():
            for budget in self._started():
                budget.step()
        self._set_strength()

    def report(self) -> Report:
        """Measure each kind on the examples that were set aside. The weights stay as they are."""
        self._started()
        if self._finished is not None and self._finished[0] == self._fingerprint():
            return self._finished[1]
        with self._mixed_precision():
            return self._report(measure(self.budgets, self._decoders))

    def finish(self) -> Report:
        """Bring every kind a standard error under its limit, if it is not, and report on them.

        The weights then move back towards where they began, with a `PulledBackWarning` if that is
        more than a tenth of the way. If no such move will do, it raises `OverLimitError` and leaves
        them as they were. Training may go on afterwards.
        """
        processes = self._started()[0].processes
        if self._frozen is not None:
            self._frozen.close()
            self._frozen = None
        is_known = self._finished is not None and self._finished[0] == self._fingerprint()
        if self._finished is None or not all(processes.gather(is_known)):
            _LOG.info("Measuring the drift")
            with self._mixed_precision():
                projects = all(processes.gather(bool(self._new)))
                reports, note = pull_back(
                    self.budgets,
                    self._anchor.pairs(),
                    projection=self._projection if projects else None,
                    margin=True,
                    tolerated=_SMALL_MOVE,
                    decoders=self._decoders,
                )
            for name, report in reports.items():
                self._kinds[name].budget.record(report.drift)
            self._finished = self._fingerprint(), self._report(reports, note)
        return self._finished[1]

    def logs(self) -> dict[str, float]:
        """The latest measurements, which are noisy during training, and the multipliers."""
        budgets = self.budgets
        drifts = {n: b.history[-1].drift if b.history else 0.0 for n, b in budgets.items()}
        return {
            "drift": max(drifts.values(), default=0.0),
            "strength": max((budget.strength for budget in budgets.values()), default=0.0),
            **{f"drift/{name}": drift for name, drift in drifts.items()},
            **{f"multiplier/{name}": budget.multiplier for name, budget in budgets.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        """Tensors and strings: the reference weights, the feedback, and a digest of each kind.

        It holds none of the caller's examples, no prediction, and not the caller's penalty.
        """
        processes_of(self.model).require_all("limit.state_dict")
        return checkpoint.encode(self.model, self._kinds)

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        changes: Mapping[str, Keep | None] | None = None,
        reference: str | None = None,
    ) -> None:
        """Go on from a `state_dict`. The limit must have been given the same examples again.

        A model's own kinds need not be given. In `changes`, `Keep(max_drift=...)` gives one
        another limit, and `None` drops it. A `reference`, theirs or a given kind's, must be the
        stored one. Load the model's weights too, before the next step.
        """
        with self._processes.all_or_none(), self._mixed_precision():
            if "limpet.Budget" in state:
                for asked in (reference, *(kind.keep.reference for kind in self._kinds.values())):
                    checkpoint.require_reference("its examples", "start", asked)
                kinds, expected = self._from_budget(state), None
            else:
                stored, expected = checkpoint.decode(
                    self.model, state, self._kinds, changes or {}, reference
                )
                kinds = {name: self._restored(name, each) for name, each in stored.items()}
                if (
                    expected is not None
                    and first_difference(expected, checksums(self.model)) is None
                ):
                    expected = None
        self._kinds, self._expected, self._finished = kinds, expected, None
        self._anchor = [self._anchor, *filter(None, (kind.anchor for kind in kinds.values()))][-1]
        self._set_strength()
        self._freeze()

    @property
    def _processes(self) -> Processes:
        return processes_of(self.model, self._group)

    @property
    def _decoders(self) -> dict[str, Any]:
        return {name: kind.keep.decode for name, kind in self._kinds.items()}

    def _fingerprint(self) -> tuple[Checksums, float]:
        with self._mixed_precision():
            return checksums(self.model), probe(self._started()[0])

    def _mixed_precision(self) -> Any:
        return autocast_forward(self.model, self._autocast)

    def _started(self) -> list[Budget]:
        if not self._kinds:
            raise BadValueError(
                "The limit has no kind of input to keep. Give it some in `keep`, or `add` one."
            )
        return list(self.budgets.values())

    def _add(self, name: str, keep: Keep, options: dict[str, Any], *, consolidates: bool) -> None:
        if name in self._kinds:
            raise BadValueError(f"The limit has a kind {name!r} already. Choose another name.")
        keep = replace(keep, **{key: options[key] for key in _KEEP_OPTIONS if key in options})
        processes = self._processes
        _LOG.info(_RECORDING, name)
        with processes.all_or_none(), self._mixed_precision():
            split = sampling.shared_split(self.model, name, keep, processes)
            keep = replace(keep, examples=None, held_out=None, digest=split.digest)
            anchor = self._anchor if self._anchor.is_present() else Anchor(self.model)
            anchor.extend()
            drifts = recorded(self.model, keep, split, self._group, distils=self.penalty is None)
            require_precision(name, keep, drifts[0], self._limit_of(keep), self._autocast)
            if self.penalty is not None and (consolidates or not self.penalty.tasks):
                draws = torch.Generator().manual_seed(self._seed * processes.size + processes.rank)
                own = {key: getattr(keep, key) for key in _KEEP_OPTIONS}
                options = {"generator": draws} | options | own | {"group": self._group}
                batches = sampling.for_curvature(split.train[processes.rank :: processes.size])
                self.penalty.consolidate(batches, **options)
            self._kinds[name] = Kind(keep, split, anchor, self._budget(keep, split, *drifts))
        self._anchor, self._finished = anchor, None
        self._set_strength()
        self._freeze()

    def _projection(self) -> Projection:
        def first(batches: list[Batch]) -> list[Batch]:
            return processes_of(self.model).gather(batches)[0]

        old = {
            name: replace(
                kind.keep,
                examples=kind.split.train if kind.split else first(kind.budget.drift.batches),
                max_drift=kind.budget.limit,
            )
            for name, kind in self._kinds.items()
        }
        new = Keep(first(self._new), forward=next(reversed(old.values())).forward)
        return Projection(self.model, self._anchor.origins(), new, old)

    def _limit_of(self, keep: Keep) -> float:
        return keep.max_drift or self.max_drift

    def _budget(self, keep: Keep, split: sampling.Split, drift: Any, teacher: Any) -> Budget:
        batch_size = self._batch_size or sampling.examples_in(split.train[0])
        examples = pace(drift, batch_size, self._processes)
        options = {"teacher": teacher, "pace": examples, "steps": self._steps}
        options["first"] = _FIRST_FOR_EXAMPLES if keep.private and teacher is not None else 1.0
        return Budget(self.penalty, drift, limit=self._limit_of(keep), **options)

    def _restored(self, name: str, stored: checkpoint.StoredKind) -> Kind:
        """The predictions are made again, unless the given kind has those of the same weights."""
        keep, split, anchor, state = stored
        given = self._kinds.get(name)
        if given and given.keep == keep and given.anchor and given.anchor.equals(anchor):
            drifts = given.budget.drift, given.budget.teacher
        else:
            _LOG.info(_RECORDING, name)
            with nullcontext() if anchor.is_present() else anchor.restored():
                distils = self.penalty is None
                drifts = recorded(self.model, keep, split, self._group, distils=distils)
        budget = self._budget(keep, split, *drifts)
        budget.load_state_dict(state, drifts=False)
        return Kind(keep, split, anchor, budget)

    def _from_budget(self, state: Mapping[str, Any]) -> dict[str, Kind]:
        """A checkpoint of limpet 0.2 holds one kind, with its inputs and predictions."""
        name, given = next(reversed(self._kinds.items()), ("consolidated", None))
        keep = Keep() if given is None else given.keep
        keep = keep if len(self._kinds) == 1 else replace(keep, digest=None, private=True)
        drift = new_drift(self.model, keep, None, self._group)
        teacher = None if self.penalty is not None else new_drift(self.model, keep, None, None)
        budget = Budget(self.penalty, drift, limit=self._limit_of(keep), teacher=teacher)
        budget.load_state_dict(state)
        with self._anchor.restored():
            is_reference = drift.measure(8).mean < budget.limit / 10
        return {name: Kind(keep, None, self._anchor if is_reference else None, budget)}

    def _before_step(self) -> list[Budget]:
        budgets = self._started()
        if self._expected is not None:
            if name := first_difference(self._expected, checksums(self.model)):
                raise MismatchError(
                    f"The limit's state was saved beside other weights: {name!r} differs. It is "
                    "from another run or step, or the model's weights were not loaded."
                )
            self._expected = None
        for anchor in {self._anchor, *filter(None, (k.anchor for k in self._kinds.values()))}:
            anchor.extend()
        self._freeze()
        return budgets

    def _freeze(self) -> None:
        self._frozen = self._frozen or freeze_statistics(self.model)

    def _set_strength(self) -> None:
        if self.penalty is not None:
            self.penalty.strength = self.logs()["strength"]

    def _report(self, reports: Mapping[str, Any], note: str | None = None) -> Report:
        budgets = self.budgets
        kinds = {n: replace(each, multiplier=budgets[n].multiplier) for n, each in reports.items()}
        own = {name for name, kind in self._kinds.items() if not kind.keep.private}
        return Report(kinds, [*filter(None, [note]), *cost_notes(budgets, kinds, own)])
