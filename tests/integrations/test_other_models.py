"""`max_drift` in `PenaltyTrainer` on models that write no text of their own."""

import copy

import torch
import transformers as hf
from torch.nn import functional as F

from limpet.integrations.transformers import PenaltyTrainer
from tests.drift.test_drift import divergences
from tests.integrations import tiny_language as tiny
from tests.integrations.test_max_drift import LIMIT, texts
from tests.integrations.test_transformers import arguments

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 12, "pad_token_id": 1, "initializer_range": 0.2}
NEW, FRESH = torch.tensor([0, 4, 5, 6, 4, 5, 6, 4, 5]), texts(256, 2)


def limited(folder, model, new, old, *, kind=PenaltyTrainer, steps=8, **parts):
    settings = {"max_steps": steps, "learning_rate": 0.02, "gradient_accumulation_steps": 1}
    of_seq2seq = [hf.Seq2SeqTrainingArguments] if issubclass(kind, hf.Seq2SeqTrainer) else []
    args = arguments(folder, *of_seq2seq, **settings)
    trainer = kind(model, args, train_dataset=[new] * 16, max_drift=LIMIT, **parts)
    trainer.consolidate(old)
    return trainer


def assert_near_the_limit(before, after):
    assert LIMIT / 5 < divergences(before, after).mean() < 1.4 * LIMIT


def test_each_label_of_a_multi_label_classifier_is_kept(tmp_path):
    config = hf.BertConfig(num_labels=3, problem_type="multi_label_classification", **SIZES)
    start = copy.deepcopy(model := hf.BertForSequenceClassification(config))
    old = [{"input_ids": row, "labels": [1.0, 0.0, 0.0]} for row in texts(64)]
    limited(tmp_path, model, {"input_ids": NEW, "labels": [1.0] * 3}, old).train()
    logits = (each.eval()(FRESH).logits for each in (start, model))
    assert_near_the_limit(*(F.pad(each[..., None], (1, 0)) for each in logits))


def test_a_new_class_does_not_take_the_old_examples(tmp_path):
    model = hf.BertForSequenceClassification(hf.BertConfig(**SIZES))
    strings, parts = (
        tiny.tokenizer().batch_decode(texts(64)),
        {"processing_class": tiny.tokenizer()},
    )
    trainer = limited(tmp_path, model, {"input_ids": NEW, "labels": 2}, strings, steps=30, **parts)
    old, model.classifier = model.classifier, torch.nn.Linear(16, 3)
    model.classifier.weight.data[:2], model.classifier.bias.data[:2] = (
        old.weight.data,
        old.bias.data,
    )
    model.num_labels = model.config.num_labels = 3
    trainer.train()
    assert model.eval()(NEW[None]).logits.argmax() == 2
    assert model(FRESH).logits.softmax(1)[:, 2].mean() < 1.4 * LIMIT


def test_an_encoder_decoder_keeps_its_answers_to_prompts(tmp_path):
    class Limited(PenaltyTrainer, hf.Seq2SeqTrainer):
        pass

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=12, decoder_start_token_id=0, dropout_rate=0.0, **sizes)
    start = copy.deepcopy(model := hf.T5ForConditionalGeneration(config)).eval()
    new, old = {"input_ids": NEW, "labels": NEW[1:4]}, [{"input_ids": row} for row in texts(32)]
    limited(tmp_path, model, new, old, kind=Limited, processing_class=tiny.tokenizer()).train()
    answers = start.generate(FRESH[:32], do_sample=True, top_k=0, max_new_tokens=64)
    written = (answers[:, :-1] == 1).cumsum(1) == 0
    inputs = {"input_ids": FRESH[:32], "decoder_input_ids": answers[:, :-1]}
    assert_near_the_limit(*(each.eval()(**inputs).logits[written] for each in (start, model)))


def test_an_audio_classifier_keeps_the_limit(tmp_path):
    sizes = {"conv_dim": [8], "conv_kernel": [8], "conv_stride": [8], "classifier_proj_size": 8}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(mask_time_prob=0.0, layerdrop=0.0, **sizes, **SIZES)
    start = copy.deepcopy(model := hf.Wav2Vec2ForSequenceClassification(config))
    old, fresh = torch.randn(2, 128, 32)
    new = {"input_values": torch.randn(32).tolist(), "labels": 1}
    rows = [{"input_values": each} for each in old.tolist()]
    limited(tmp_path, model, new, rows, processing_class=hf.Wav2Vec2FeatureExtractor()).train()
    assert_near_the_limit(*(each.eval()(fresh).logits for each in (start, model)))
