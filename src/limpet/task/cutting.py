"""Deciding whether a batch may be cut into its examples, or must be run uncut."""

from collections.abc import Hashable

import torch
from torch import Tensor

from limpet.data import huggingface
from limpet.data.batches import (
    Batch,
    Whole,
    count_examples,
    form_of,
    list_lengths,
    take,
    why_ambiguous,
    why_ragged,
)
from limpet.data.nesting import is_sequence, tensors
from limpet.errors import LimpetError
from limpet.task.running import Runner

_OTHER_ROWS = "a slice of it does not give one row of outputs for each of its own rows"


class Cutting:
    """The first batch of each form is tried. Once one is ragged, all of that form are."""

    def __init__(self, runner: Runner, *, whole_batches: bool) -> None:
        self.sampling = False
        """Few of the examples will be measured, so a trial needs no graph."""
        self._runner = runner
        self._whole_batches = whole_batches
        self._tried: set[Hashable] = set()
        self._ragged: dict[Hashable, str] = {}
        self._fixed_lists: set[Hashable] = set()

    def prepare(self, batch: Batch, *, widened: bool) -> Batch:
        """The batch as it is if it may be cut, and else as a `Whole`."""
        if isinstance(batch, Whole):
            return batch
        if self._whole_batches:
            return self._runner.count(batch, "`whole_batches` is set", widened=widened)
        form = form_of(batch)
        model = self._runner.model
        if ragged := why_ragged(batch) or huggingface.why_images_are_ragged(model, batch):
            self._ragged[form] = ragged
        if reason := self._ragged.get(form) or self._why_ambiguous(batch):
            return self._runner.count(batch, reason, widened=widened)
        is_single = count_examples(batch) == 1  # which cannot show how rows are pooled
        if self._is_conventional(batch) or (is_single and not is_sequence(batch)):
            return batch
        if (trial := (form, is_single)) in self._tried:
            return batch
        self._tried.add(trial)
        whole = self._try(batch, widened)
        if whole is not None:
            self._ragged[form] = whole.reason
        return batch if whole is None else whole

    def _why_ambiguous(self, batch: Batch) -> str | None:
        """Lists that were as long in a batch of another size do not follow the examples."""
        lengths = list_lengths(batch)
        if not lengths or lengths in self._fixed_lists:
            return None
        if (reason := why_ambiguous(batch)) is None:
            self._fixed_lists.add(lengths)
        return reason

    def _is_conventional(self, batch: Batch) -> bool:
        """Rows that each have a label, or a text, are certainly examples."""
        is_labelled = is_sequence(batch) and len(batch) > 1 and isinstance(batch[1], Tensor)
        return self._runner.forward is None and (is_labelled or huggingface.is_text(batch))

    def _try(self, batch: Batch, widened: bool) -> Whole | None:
        """Nodes of graphs or patches of images share a first axis, as examples do."""
        size = count_examples(batch)
        last = self._shape(take(batch, slice(size - 1, size)), widened)
        is_one_row = last is not None and last[:1] == (1,)
        if is_one_row and not any(map(_may_number_groups, tensors(batch))):
            return None
        twice = self._shape(take(batch, torch.zeros(2, dtype=torch.long)), widened)
        # Two graphs give two rows from one node too. Other faults are left to later checks.
        if last is not None and twice is not None and twice[:1] in ((), (2,)):
            is_pooled = len(last) == len(twice) and last[:1] > (1,)
            if not is_pooled:
                return None
        whole = self._runner.count(batch, _OTHER_ROWS, widened=widened)
        together = self._runner.counted_prediction().outputs.shape
        if twice is not None and twice[1:] != together[1:]:  # the examples are on a later axis
            return None
        # Slices of time steps, or of each item of a list, leave the outputs' shape alone.
        is_other_axis = last == twice == together and together[0] > 1
        return whole if is_other_axis or _may_be_pooled(batch, together[0]) else None

    def _shape(self, part: Batch, widened: bool) -> torch.Size | None:
        """Of the outputs, or None if the model fails on a part of a batch."""
        try:
            return self._runner.output_shape(part, widened=widened, graph=not self.sampling)
        except (LimpetError, torch.OutOfMemoryError):
            raise
        except Exception:
            return None


def _may_number_groups(values: Tensor) -> bool:
    """As the graph of each node does: 0, 0, 0, 1, 1."""
    is_index = values.ndim == 1 and values.dtype in (torch.int32, torch.int64)
    return is_index and bool((values.diff() >= 0).all())


def _may_be_pooled(batch: Batch, rows: int) -> bool:
    """False for what is more likely a mistake, such as flattened tokens or an unbatched input."""
    size, (first, *others) = count_examples(batch), tensors(batch)
    if not others:  # nothing says which rows belong together, so they must divide evenly
        return first.ndim > 1 and size % max(rows, 1) == 0
    return rows <= size or (isinstance(batch, list | tuple) and rows == len(batch))
