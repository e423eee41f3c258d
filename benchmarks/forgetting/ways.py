"""The ways to fine-tune, and to change an adapter afterwards. Each leaves a plain LoRA adapter."""

import resource
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice, pairwise
from pathlib import Path

import peft
import torch
import transformers
from corpora import Corpora, Row, shuffled
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from peft.tuners.lora.intruders import reduce_intruder_dimension

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
BATCH, RATE = 4, 1e-3
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


@dataclass
class Setting:
    model: str
    task: str
    steps: int
    seed: int
    data: Path

    @cached_property
    def corpora(self) -> Corpora:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[self.model])
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return Corpora(self.data, tokenizer)

    @property
    def collate(self):
        return transformers.DataCollatorForSeq2Seq(self.corpora.tokenizer)

    def base(self):
        # The same function as GPT-2's own, in one kernel.
        fused = {"activation_function": "gelu_pytorch_tanh"} if self.model == "distilgpt2" else {}
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(MODELS[self.model], dtype=torch.bfloat16, **fused)

    def tuned(self, folder: Path):
        return peft.PeftModel.from_pretrained(self.base(), folder).eval()

    def examples(self) -> list[Row]:
        return shuffled(self.corpora.task(self.task, "train"), self.seed)[: self.steps * BATCH]


class Clock(transformers.TrainerCallback):
    """The processor's time when the first step began, and when the last one ended."""

    def __init__(self):
        self.first = self.last = None

    def on_step_begin(self, *args, **kwargs):
        self.first = self.first or time.process_time()

    def on_step_end(self, *args, **kwargs):
        self.last = time.process_time()


def train(setting: Setting, way: dict, folder: Path) -> dict:
    """`mix` is the number of general examples that join each new one."""
    model, rows, mix = setting.base(), setting.examples(), way.get("mix", 0)
    if mix:
        general = setting.corpora.general(chats=setting.task != "licences")
        rows += islice(cycle(general), round(mix * len(rows)))
    transformers.set_seed(setting.seed)
    saving = {}
    if "corda" in way:
        model, saving = corda(setting, model, int(way["corda"]), folder)
    else:
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    kind, options, clock = transformers.Trainer, {}, Clock()
    if "max_drift" in way:
        from curvature import trainer_for

        stored = folder.parent / f"{setting.model}-penalty.safetensors"
        kind, options = trainer_for(way, model, setting.corpora.tokenizer, stored)
        options["max_drift"] = way["max_drift"]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=setting.steps,
            learning_rate=way.get("rate", RATE),
            warmup_steps=4,
            per_device_train_batch_size=round(BATCH * (1 + mix)),
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            seed=setting.seed,
        )
        start = time.process_time()
        trainer = kind(
            model,
            arguments,
            train_dataset=rows,
            data_collator=setting.collate,
            processing_class=setting.corpora.tokenizer,
            callbacks=[clock],
            **options,
        )
        trainer.train()
        marks = pairwise([start, clock.first, clock.last, time.process_time()])
    model.save_pretrained(folder, **saving)
    seconds = dict(zip(("setup", "steps", "end"), (b - a for a, b in marks), strict=True))
    return {"seconds": seconds} | (reported(trainer.report()) if "max_drift" in way else {})


def corda(setting: Setting, model, texts: int, folder: Path):
    """CorDA's knowledge-preserving mode, and the arguments that save it as a plain adapter."""
    pieces, chats = (setting.corpora.general(chats) for chats in (False, True))
    rows = pieces[: texts // 2] + chats[: texts // 2]

    def run_model():
        for row in rows:
            model.base_model(torch.tensor([row["input_ids"]]))

    cache = str(folder.parent / f"{setting.model}-corda{texts}.pt")
    options = CordaConfig(corda_method="kpm", cache_file=cache)
    layers = r".*_proj|.*\.c_(attn|fc)"
    config = peft.LoraConfig(
        **LORA | {"target_modules": layers}, init_lora_weights="corda", corda_config=options
    )
    preprocess_corda(model, config, run_model)
    model = peft.get_peft_model(model, config)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(folder / "initial")
    model.peft_config["default"].init_lora_weights = "corda"
    return model, {"path_initial_model_for_weight_conversion": str(folder / "initial")}


def reported(report) -> dict:
    """What limpet says of a run, to set beside what the judge finds."""
    names = ("drift", "error", "multiplier")
    kinds = {name: {n: getattr(kind, n) for n in names} for name, kind in report.kinds.items()}
    return {"reported": kinds, "notes": list(report.notes)}


def scale(setting: Setting, model, factor: float) -> dict:
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= factor
    return {}


def intruder(setting: Setting, model, kept: float) -> dict:
    """PEFT's `reduce_intruder_dimension`, which keeps that share of each intruder dimension."""
    reduce_intruder_dimension(model, "default", "new", mitigation_lambda=kept, logging_sink=None)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model, adapter_name="new"))
    model.set_adapter("default")
    model.delete_adapter("new")
    return {}


def beside_a_step(setting: Setting, seconds: float) -> dict:
    """With a plain step's time in the same process, for the machine's load changes both."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # of the process so far
    with tempfile.TemporaryDirectory() as folder:
        plain = train(replace(setting, steps=10), {}, Path(folder))["seconds"]["steps"]
    return {"seconds": {"afterwards": seconds, "plain_step": plain / 10}, "peak_mb": peak}


def repair(setting: Setting, model, max_drift: float) -> dict:
    """The times are those with the base's cache warm, which the untimed part makes sure of."""
    import limpet
    from limpet.integrations.transformers import own_kinds

    rows = setting.examples()
    new = [dict(setting.collate(rows[i : i + BATCH])) for i in range(0, len(rows), BATCH)]
    keep = partial(own_kinds, model, setting.corpora.tokenizer, reference="base")
    limpet.DriftLimit(model, keep())
    start = time.process_time()
    report = limpet.repair(model, new, keep(), max_drift=max_drift)
    return beside_a_step(setting, time.process_time() - start) | reported(report)


def compare(setting: Setting, model, max_drift: float) -> dict:
    """It changes nothing, and is here to be timed, with the base's cache warm."""
    import limpet
    from limpet.integrations.transformers import own_kinds

    keep = partial(own_kinds, model, setting.corpora.tokenizer, reference="base")
    limpet.DriftLimit(model, keep())
    start = time.process_time()
    report = limpet.compare(None, model, keep(), max_drift=max_drift)
    return beside_a_step(setting, time.process_time() - start) | reported(report)


# Each changes the adapter that the rest of the way has trained, and returns more of the record.
AFTERWARDS = {"scale": scale, "intruder": intruder, "repair": repair, "compare": compare}
# A tag changes nothing, and tells runs of different versions of the code apart.
NAMES = ("rate", "mix", "corda", "max_drift", "through", "penalty", *AFTERWARDS, "tag")
