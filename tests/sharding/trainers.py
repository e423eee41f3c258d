"""Hugging Face's Trainer in two processes, under DDP, FSDP2 or DeepSpeed."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from safetensors.torch import load_file

import limpet
from limpet.integrations.transformers import PenaltyTrainer
from tests.integrations import by_hand, tiny_language
from tests.integrations.test_transformers import Classifier, arguments, rows
from tests.sharding.world import whole

IMPORTS = ("transformers.trainer", "peft", "tests.sharding.trainers")


@contextmanager
def engine(name, **fsdp):
    """The training arguments for it. On a CPU, Accelerate would quietly run DDP for FSDP."""
    plain = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        plain(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP  # from which it is read again

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        if name == "fsdp":
            stack.enter_context(mock.patch.object(AcceleratorState, "__init__", with_fsdp))
            yield {"fsdp": True, "fsdp_config": fsdp}
        elif name == "ddp":
            yield {}
        else:
            config = {
                "zero_optimization": {"stage": int(name[-1])},
                "zero_allow_untested_optimizer": True,
                **dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto"),
                "gradient_accumulation_steps": "auto",
            }
            on_cpus = ("gloo", DistributedType.MULTI_CPU)  # or it counts one process
            stack.enter_context(
                mock.patch.object(PartialState, "_prepare_backend", return_value=on_cpus)
            )
            yield {"deepspeed": config, "use_cpu": False}


def _require(name, trainer):
    weights = [p for p in trainer.model.parameters() if p.requires_grad]
    assert trainer.args.world_size == 2
    if name == "fsdp":
        assert sum(p.to_local().numel() for p in weights) < sum(p.numel() for p in weights)
    elif name != "ddp":
        assert trainer.model_wrapped.zero_optimization_stage() == int(name[-1])


def _trained(name, trainer, resume=None):
    trainer.train(resume)
    state = whole(dict(trainer.model.state_dict()))
    _require(name, trainer)
    plain = {key.replace("_checkpoint_wrapped_module.", ""): v for key, v in state.items()}
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    keys = [key for key in ("loss", "penalty", "drift", "strength") if key in logs[-1]]
    return {"weights": plain, **{key: torch.tensor([each[key] for each in logs]) for key in keys}}


def with_a_penalty(world, name, **fsdp):
    """Trained, resumed with a penalty that knows nothing, and consolidated after training."""
    folder, results = Path(f"penalty-{name}-{len(fsdp)}"), {}
    for resume in (None, str(folder / "checkpoint-2")):
        model, penalty, x, y = by_hand.new_task(Classifier)
        if resume:
            penalty = limpet.Penalty(model, penalty.estimator, strength=penalty.strength)
        with engine(name, **fsdp) as options:
            options |= {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 1}
            saving = {} if resume else {"save_strategy": "steps", "save_steps": 2}
            args = arguments(folder, **options, **saving)
            trainer = PenaltyTrainer(model, args, train_dataset=rows(x, y), penalty=penalty)
            results["resumed" if resume else "straight"] = _trained(name, trainer, resume)
            if resume:
                trainer.consolidate(rows(x[:7], y[:7]))
    saved = load_file(folder / "checkpoint-2" / "penalty.safetensors")
    return results | {"importance": penalty.importance(), "saved": saved}


def under_a_limit(world, name, lora, **fsdp):
    """On the model's own text."""
    folder, results = Path(f"limit-{name}-{lora}"), {}
    for resume in (None, str(folder / "checkpoint-4")):
        model = tiny_language.model(**{"r": 2} if lora else {})
        with engine(name, **fsdp) as options:
            options |= {"optim": "sgd", "learning_rate": 0.5 if lora else 0.1, "max_steps": 6}
            options["optim_args"] = "momentum=0.3"  # FSDP cannot load an optimizer without state
            saving = {} if resume else {"save_strategy": "steps", "save_steps": 4}
            trainer = PenaltyTrainer(
                model,
                arguments(folder, **options, **saving),
                train_dataset=tiny_language.new_text(48),
                processing_class=tiny_language.tokenizer(),
                max_drift=0.01,
            )
            result = _trained(name, trainer, resume) | {"final": trainer.drift()}
        assert 0 < result["final"] <= 0.01
        assert result["strength"].max() > 0
        results["resumed" if resume else "straight"] = result
    return results


def assert_alike(results, expected):
    """Float32, summed in another order, and then fed back through the strength."""
    for result, plain in zip(results, expected, strict=True):
        torch.testing.assert_close(result, plain, rtol=2e-3, atol=1e-5)
        resumed, straight = (result[run]["weights"] for run in ("resumed", "straight"))
        torch.testing.assert_close(resumed, straight, rtol=1e-4, atol=1e-5)
