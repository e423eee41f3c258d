"""Other ways to keep `max_drift` than the default's distillation: by curvature, and by both."""

from pathlib import Path

import peft
import torch

import limpet
from limpet.integrations.peft import lora_adapters
from limpet.integrations.transformers import PenaltyTrainer, own_kinds
from limpet.limit.projection.moments import DAMPING
from limpet.limit.projection.positions import weighted


def kronecker(model, tokenizer, file: Path) -> limpet.Penalty:
    """Low-rank Kronecker factors on every other batch of the model's own text, measured once."""
    fisher = limpet.KroneckerFisher("sample", rank=32)
    penalty = limpet.Penalty(model, fisher, strength=0.0, adapters=lora_adapters)
    if not file.exists():
        kinds = own_kinds(model, tokenizer).values()
        penalty.consolidate([batch for kind in kinds for batch in kind.examples[::2]])
        penalty.save(file)
    penalty.load(file)
    return penalty


class Mixed(PenaltyTrainer):
    """Distillation, beside a second limit that sets a penalty's strength."""

    def __init__(self, model, *args, beside: limpet.Penalty, max_drift: float, **options):
        super().__init__(model, *args, max_drift=max_drift, **options)
        kinds = own_kinds(model, self.processing_class)
        self.second = limpet.DriftLimit(model, kinds, max_drift, penalty=beside)

    def training_step(self, *args, **options):
        if self.state.global_step:
            self.second.step()
        loss = super().training_step(*args, **options)
        self.second.backward()
        return loss


class Projected(PenaltyTrainer):
    """Distillation, while each lower factor is trained as Ã and used as Ã N (N + λ O)⁻¹.

    That is the same as multiplying its first value, its gradients and its updates by the matrix.
    """

    def __init__(self, model, *args, weight: float, **options):
        super().__init__(model, *args, **options)
        rows, kinds = self.train_dataset, own_kinds(model, self.processing_class).values()
        batches = [self.data_collator(rows[i : i + 4]) for i in range(0, len(rows), 4)]
        new = _moments(model, weighted(model, limpet.Keep(batches), 1.0))
        old = _moments(model, [b for kind in kinds for b in weighted(model, kind, 1 / len(kinds))])
        solved, self.matrices = {}, {}
        for factor, n in new.items():
            if id(n) not in solved:
                o = old[factor]
                damping = torch.diag(DAMPING * (n + o).diagonal())
                lower = torch.linalg.cholesky(n + damping + weight * (o + damping))
                solved[id(n)] = torch.cholesky_solve(n + damping, lower).T
            self.matrices[factor] = solved[id(n)]
            factor.data.copy_(factor.data @ solved[id(n)])
        self.create_optimizer()
        self.optimizer.register_step_post_hook(self._project_updates)

    def training_step(self, *args, **options):
        loss = super().training_step(*args, **options)
        self.before = {factor: factor.detach().clone() for factor in self.matrices}
        for factor, matrix in self.matrices.items():
            factor.grad = factor.grad @ matrix.T
        return loss

    def _project_updates(self, *_):
        for factor, before in self.before.items():
            factor.data.copy_(before + (factor.data - before) @ self.matrices[factor])


@torch.no_grad()
def _moments(model, batches) -> dict[torch.Tensor, torch.Tensor]:
    """The dense second moment of each lower factor's inputs. Those with one input share it."""
    moments, last = {}, {}

    def add(layer, args):
        factor, (inputs,) = layer.lora_A["default"].weight, args
        if inputs is last.get("inputs"):
            moments[factor] = last["moment"]
            return
        weights = batch.weights(inputs.shape[:-1], inputs.device)
        rows = (inputs.flatten(0, -2).float() * weights.sqrt()[:, None])[weights > 0]
        if factor not in moments:
            moments[factor] = rows.new_zeros(rows.shape[1], rows.shape[1])
        last.update(inputs=inputs, moment=moments[factor].addmm_(rows.T, rows))

    layers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.Linear)]
    hooks = [layer.register_forward_pre_hook(add) for layer in layers]
    for batch in batches:
        model.get_decoder()(batch.batch["input_ids"], use_cache=False)
    for hook in hooks:
        hook.remove()
    return moments


def trainer_for(way: dict, model, tokenizer, file: Path) -> tuple[type, dict]:
    """`through=λ` trains through the projection. `penalty=1` is the penalty alone, and 0.5 both."""
    if "through" in way:
        return Projected, {"weight": way["through"]}
    if "penalty" not in way:
        return PenaltyTrainer, {}
    penalty = kronecker(model, tokenizer, file)
    return (
        (PenaltyTrainer, {"penalty": penalty})
        if way["penalty"] == 1
        else (Mixed, {"beside": penalty})
    )
