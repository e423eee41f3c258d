"""`limpet merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter

from limpet.cli import model_options as options
from limpet.cli.job import running

_EXAMPLES = 512
_EXPERTS = "Two or more PEFT adapters or whole models of one base, each with a file of its task."


def merge(
    pairs: Annotated[list[str], Argument(metavar="TUNED=DATA...", help=_EXPERTS)],
    out: options.Out,
    base: options.Base = None,
    max_drift: options.MaxDrift = options.MAX_DRIFT,
    keep: options.Kept = None,
    max_length: options.MaxLength = options.MAX_LENGTH,
    load_in_4bit: options.FourBit = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    dtype: options.Dtype = options.Precision.auto,
    as_json: options.AsJson = False,
) -> None:
    """Merge fine-tuned models into one that does all their tasks, within a limit on drift."""
    files = options.kept_files(keep)
    if len(pairs) < 2:
        raise BadParameter("expected two experts or more. For one, use `limpet repair`.")
    names, paths = zip(*map(_model_and_data, pairs), strict=True)
    with running("merge", out, inputs=[*names, base], as_json=as_json) as job:
        from transformers import set_seed

        from limpet import Keep
        from limpet.cli import examples, experts, models, saving
        from limpet.merging.on_data import Expert, merge_on_data

        samples = [examples.Sample(path, _EXAMPLES, seed) for path in paths]
        place = models.placement(device, dtype, load_in_4bit)
        sources = experts.find(names, base)
        base, tokenizer = sources[0].require_base(), sources[0].tokenizer
        length = sources[0].max_length(max_length)
        tasks = [sample.split(tokenizer, length) for sample in samples]
        kept = examples.kept(files, tokenizer, length, seed)
        set_seed(seed)
        model, reference, origins, weights = experts.load(sources, place)
        named = {}
        for label, own, task in zip(_labels(names), weights, tasks, strict=True):
            train, held_out = (examples.batches(x, tokenizer) for x in (task.train, task.held_out))
            named[label] = Expert(own, Keep(train, held_out=held_out))
        kinds = models.kinds_of_base(model, reference, tokenizer, kept, seed)
        job.report = merge_on_data(
            model, origins, named, kinds, base=reference, max_drift=max_drift
        )
        if job.is_main:
            saving.save(job.output.files, model, tokenizer, job.report, base=base, verb="Merged")


def _model_and_data(text: str) -> tuple[str, Path]:
    """Either may have an equals sign of its own, as `runs/rate=1e-3` has."""
    cuts = [(text[:i], text[i + 1 :]) for i in range(1, len(text) - 1) if text[i] == "="]
    if not cuts:
        raise BadParameter(f"expected TUNED=DATA, but found {text!r}.")
    model, data = next((cut for cut in cuts if Path(cut[1]).expanduser().exists()), cuts[-1])
    return model, Path(data)


def _labels(names: tuple[str, ...]) -> list[str]:
    """The folders' own names where they differ, for the report is uploaded with the model."""
    short = [Path(name).resolve().name for name in names]
    return short if len(set(short)) == len(short) else list(names)
