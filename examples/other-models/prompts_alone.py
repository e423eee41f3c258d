"""An encoder-decoder learns to write SQL, and keeps its translations. It is given only prompts."""

import torch
from common import data_folder, divergences, settings, show, shuffled_lines
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from limpet.integrations.transformers import PenaltyTrainer

NAME = "google/flan-t5-small"
data, tokenizer = data_folder(__doc__), AutoTokenizer.from_pretrained(NAME)
news = shuffled_lines(data / "ntrex/newstest2019-src.eng.txt")
prompts = [f"Translate to German: {line}" for line in news if len(line) < 70]
queries = [row["text"].split("\nA: ") for row in shuffled_lines(data / "wikisql/train.jsonl")]
new = [tokenizer(question, text_target=sql) for question, sql in queries if len(question) < 170]
collator = DataCollatorForSeq2Seq(tokenizer)


@torch.no_grad()
def judged(model):
    """The logits on the original's answers to fresh prompts, and the loss on fresh queries."""
    logits = model.eval()(**fresh, labels=answers).logits[answers != tokenizer.pad_token_id]
    return logits, model(**collator(new[-16:])).loss


model = AutoModelForSeq2SeqLM.from_pretrained(NAME)
torch.manual_seed(0)
fresh = tokenizer(prompts[-48:], padding=True, return_tensors="pt")
answers = model.generate(**fresh, do_sample=True, top_k=0, max_new_tokens=32)[:, 1:].contiguous()
before, loss = judged(model)
show("start", new=loss)
for run in ("free", "limited"):
    arguments = TrainingArguments(**settings(steps=20, learning_rate=5e-3, batch_size=4))
    torch.manual_seed(0)
    lora = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules="all-linear")
    model = get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(NAME), lora)
    parts = {"data_collator": collator, "train_dataset": new[:-16], "processing_class": tokenizer}
    if run == "free":
        trainer = Trainer(model, arguments, **parts)
    else:
        trainer = PenaltyTrainer(model, arguments, **parts, keep={"german": prompts[:96]})
    trainer.train()
    after, loss = judged(model)
    agreement = (after.argmax(1) == before.argmax(1)).float().mean()
    show(run, drift=divergences(before, after).mean(), old=agreement, new=loss)
print(trainer.report())
