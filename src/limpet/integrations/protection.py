"""What `penalty=`, `max_drift=` and `keep=` do in any trainer, from the start to an error."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from limpet import DriftLimit, Keep, Penalty, Report
from limpet.distributed.deepspeed import partitioned
from limpet.distributed.fsdp import is_sharded
from limpet.distributed.processes import Processes
from limpet.distributed.replicas import broadcast_weights
from limpet.errors import (
    BadValueError,
    LimpetError,
    MismatchError,
    NotFiniteError,
    OverLimitError,
)
from limpet.integrations.training import require_penalty
from limpet.limit.keep import as_kinds
from limpet.support.arguments import check_choice, check_number
from limpet.support.autocast import autocast_forward
from limpet.text.kinds import own_kinds
from limpet.text.models import can_write

DEFAULT_MAX_DRIFT = 0.05
_KEEP_OPTIONS = ("likelihood", "forward", "whole_batches")
_log = logging.getLogger("limpet")


@dataclass(frozen=True)
class Run:
    """What a trainer knows of its run. `prepare` turns a kind's examples into batches."""

    model: nn.Module
    tokenizer: Any
    prepare: Callable[[Keep], Keep]
    group: Any
    seed: int
    autocast: torch.dtype | None
    steps: int | None
    batch_size: int | None
    tokens: int | None = None
    new: list[Any] | None = None
    """A few batches of the new task."""

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For generation: equal weights in all processes, under training's autocast."""
        broadcast_weights(self.model, Processes(self.group))
        with autocast_forward(self.model, self.autocast):
            yield


@dataclass(frozen=True)
class Checkpoint:
    """limpet's part of a checkpoint. What it lacks is `None`."""

    name: str
    load_penalty: Callable[[Penalty], None] | None
    limit: Mapping[str, Any] | None


class Protection:
    """A trainer's `Penalty`, its `DriftLimit`, or both. With neither, it does nothing."""

    def __init__(
        self, penalty: Penalty | None, max_drift: float | None, keep: Any, reference: str
    ) -> None:
        check_choice("reference", reference, ["start", "base"])
        if max_drift is None and (keep is not None or reference != "start"):
            max_drift = DEFAULT_MAX_DRIFT
        if max_drift is not None:
            check_number("max_drift", max_drift, zero=False)
        self.penalty = None if penalty is None else require_penalty(penalty)
        self.max_drift, self.reference = max_drift, reference
        self.limit: DriftLimit | None = None
        self._given = {name: k for name, k in as_kinds(keep).items() if k.examples is not None}
        # The entries that drop one of the model's own kinds, or change its limit.
        named = keep.items() if isinstance(keep, Mapping) else ()
        self._changes = {name: kind for name, kind in named if name not in self._given}
        self._consolidated = self._started = self._stepped = False

    def has_inputs(self, run: Run) -> bool:
        """Whether there is anything to keep a limit on."""
        return bool(self._given) or self._consolidated or can_write(run.model, run.tokenizer)

    def consolidate(self, run: Run, examples: Any, options: Mapping[str, Any]) -> None:
        """Under a limit, add a kind. Without one, `examples` are this process's batches."""
        if self.max_drift is None:
            return self._consolidate_penalty(run, examples, options)
        kind = examples if isinstance(examples, Keep) else Keep(examples)
        kind = replace(kind, **{name: options[name] for name in _KEEP_OPTIONS if name in options})
        with run.writing():
            kind = run.prepare(kind)
        limit = self._limit_of(run)
        names = ("old" if number == 1 else f"old {number}" for number in count(1))
        name = next(name for name in names if name not in (*limit.kinds, *self._given))
        limit.add(name, kind, **{k: v for k, v in options.items() if k not in _KEEP_OPTIONS})
        self._consolidated = True

    def start(self, run: Run, checkpoint: Checkpoint | None = None) -> None:
        """Add the kinds before the first run, and take a checkpoint's state."""
        self._stepped = False
        if self.limit is not None:
            self._limit_of(run)
        if self.max_drift is not None and checkpoint is not None:
            self._require_resumable(checkpoint)
        if self.max_drift is not None and not self._started:
            self._add_kinds(run, resuming=checkpoint is not None)
        if checkpoint is not None:
            self.load_penalty(checkpoint)
            if self.limit is not None and checkpoint.limit is not None:
                self.limit.load_state_dict(
                    checkpoint.limit, changes=self._changes, reference=self.reference
                )
        self._started = True

    def load_penalty(self, checkpoint: Checkpoint) -> None:
        """Take a checkpoint's penalty, if it has one, unless that would lose a task."""
        if (penalty := self.penalty) is None:
            return
        if checkpoint.load_penalty is None:
            warnings.warn(
                f"{checkpoint.name} holds no penalty, so training resumes with {penalty!r} as it "
                "is.",
                stacklevel=3,
            )
            return
        before = copy.copy(penalty)
        checkpoint.load_penalty(penalty)
        if (tasks := penalty.tasks) < before.tasks:
            penalty.load_state_dict(before.state_dict())
            raise MismatchError(
                f"{checkpoint.name} was saved with {tasks} consolidated tasks, and resuming from "
                f"it would drop some of the penalty's {before.tasks}. Start a new task without "
                "resuming; to go back to the checkpoint, give the trainer a new penalty."
            )

    def backward(self, scale: float) -> None:
        if self.limit is not None:
            self.limit.backward(scale)
        elif self.penalty is not None:
            self.penalty.backward(scale)

    def loss(self) -> Tensor:
        """What `backward` adds, as a term of the loss."""
        if self.limit is not None:
            return self.limit.loss()
        return torch.zeros(()) if self.penalty is None else self.penalty()

    def step(self) -> None:
        if self.limit is not None:
            self._stepped = True
            self.limit.step()

    def finish(self) -> Report | None:
        return None if self.limit is None else self.limit.finish()

    def end(self, group: Any) -> Report | None:
        """Finish, and tell the user what held the new task back."""
        if (report := self.finish()) is not None and Processes(group).rank == 0:
            for note in report.notes:
                _log.warning(note)
        self._stepped = False
        return report

    def logs(self) -> dict[str, float]:
        return {} if self.limit is None else self.limit.logs()

    def report(self) -> Report:
        if self.max_drift is None:
            raise BadValueError("A trainer measures drift only with `max_drift=`. See `Drift`.")
        if self.limit is None or not self.limit.kinds:
            raise BadValueError("There is no drift yet. Start training, or call `consolidate`.")
        return self.limit.report()

    def save_after(self, error: BaseException, save: Callable[[], Path], group: Any) -> None:
        """Save the trained weights, within the limit if they can be, and say where."""
        by_the_limit = isinstance(error, OverLimitError | NotFiniteError)
        if not self._stepped or self.limit is None:
            return
        # Only the limit's errors reach all processes at the same point. After another, the first
        # process saves its own copy of the weights, if it has one, and waits for no other.
        if group is not None and not by_the_limit:
            model = self.limit.model
            if Processes(group).rank or is_sharded(model) or partitioned(model):
                return
        self._stepped, where = False, "may be over the limit"
        if group is None and not by_the_limit:
            with suppress(Exception):  # the first error is the one to show
                self.finish()
                where = "are within the limit"
        try:
            message = f"The trained weights {where}, and are saved in {save()}."
        except Exception as failure:
            message = f"The trained weights {where}, and could not be saved: {failure}"
        if isinstance(error, LimpetError):
            error.args = (f"{error} {message}",)
        else:
            _log.warning(message)

    def _limit_of(self, run: Run) -> DriftLimit:
        if self.limit is None:
            assert self.max_drift is not None
            self.limit = DriftLimit(
                run.model,
                {},
                self.max_drift,
                new=run.new,
                penalty=self.penalty,
                group=run.group,
                steps=run.steps,
                batch_size=run.batch_size,
                autocast=run.autocast,
                seed=run.seed,
            )
        elif set(self.limit.model.parameters()).isdisjoint(run.model.parameters()):
            raise BadValueError(
                "The limit belongs to another model than the one that is trained. Create a new "
                "trainer or callback for each model."
            )
        return self.limit

    def _add_kinds(self, run: Run, *, resuming: bool) -> None:
        writes = not self._consolidated and can_write(run.model, run.tokenizer)
        if not writes and not resuming and (self.reference != "start" or as_kinds(self._changes)):
            raise BadValueError(
                '`reference="base"`, and a `Keep` without examples, change the kinds that a '
                "language model writes, and this run has none. They need the model's tokenizer, "
                "and `consolidate` stands in their place: give its examples as `keep=` instead."
            )
        kinds: dict[str, Keep] = {}
        with run.writing():
            given = {name: run.prepare(kind) for name, kind in self._given.items()}
            if writes and not resuming:  # a checkpoint holds their tokens
                kinds |= own_kinds(
                    run.model,
                    run.tokenizer,
                    self._changes | dict.fromkeys(given),
                    reference=self.reference,
                    steps=run.steps,
                    tokens=run.tokens,
                    group=run.group,
                )
        limit = self._limit_of(run)
        for name, kind in (kinds | given).items():
            if name not in limit.kinds:  # from a start that failed halfway
                limit.add(name, kind)

    def _require_resumable(self, checkpoint: Checkpoint) -> None:
        if checkpoint.limit is None:
            raise MismatchError(
                f"{checkpoint.name} holds no state of a limit, so the model that the drift counts "
                "from is unknown. Resume from a whole checkpoint of a run under `max_drift`, or "
                "load its weights and start a new run from them."
            )

    def _consolidate_penalty(
        self, run: Run, batches: Iterable[Any], options: Mapping[str, Any]
    ) -> None:
        """In the precision of the weights, unless the model runs only under autocast."""
        if self.penalty is None:
            raise BadValueError("`consolidate` needs a trainer with `max_drift=` or `penalty=`.")
        broadcast_weights(run.model, Processes(run.group))
        options = {"group": run.group, **options}
        if run.autocast is not None and isinstance(batches, Iterator):
            batches = list(batches)  # they may be read twice
        try:
            self.penalty.consolidate(batches, **options)
        except RuntimeError:
            if run.autocast is None:
                raise
            with autocast_forward(run.model, run.autocast):
                self.penalty.consolidate(batches, **options)
