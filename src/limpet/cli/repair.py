"""`limpet repair`."""

from limpet.cli import model_options as options
from limpet.cli.job import running
from limpet.errors import BadValueError

_EXAMPLES = 512


def repair(
    tuned: options.Tuned,
    data: options.Data,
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
    """Bring a fine-tuned model within a limit on drift, and keep its task."""
    files = options.kept_files(keep)
    with running("repair", out, inputs=[tuned, base], as_json=as_json) as job:
        from transformers import set_seed

        import limpet
        from limpet.cli import examples, models, saving

        sample = examples.Sample(data, _EXAMPLES, seed)
        place = models.placement(device, dtype, load_in_4bit)
        source = models.find(tuned, base)
        base, tokenizer, length = (
            source.require_base(),
            source.tokenizer,
            source.max_length(max_length),
        )
        if load_in_4bit and not source.adapter:
            raise BadValueError("Quantised weights cannot be repaired. Leave --load-in-4bit out.")
        task = sample.split(tokenizer, length)
        kept = examples.kept(files, tokenizer, length, seed)
        set_seed(seed)
        model = models.load(source, place, trainable=True)
        reference = models.load_base(source, model, place)
        kinds = models.kinds_of_base(model, reference, tokenizer, kept, seed)
        new = limpet.Keep(
            examples.batches(task.train, tokenizer),
            held_out=examples.batches(task.held_out, tokenizer),
        )
        job.report = limpet.repair(model, new, kinds, base=reference, max_drift=max_drift)
        if job.is_main:
            saving.save(job.output.files, model, tokenizer, job.report, base=base, verb="Repaired")
