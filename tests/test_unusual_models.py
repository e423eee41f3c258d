"""Each script of examples/unusual-models gives what plain autograd gives."""

import pytest
import torch
import transformers

import limpet
from tests import recipes, reference
from tests.helpers import assert_same

# The second comes from Transformers under torch 2.9.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Please use the new API")


def test_sentence_embeddings():
    names = recipes.run("in_batch_negatives")
    model, (batch,), scores = names["model"], names["batches"], names["scores"]
    expected = recipes.softmax_fisher(model, lambda: scores(model, batch)[0])
    actual = names["penalty"].importance()
    assert_same(actual, expected, 1e-3)
    with pytest.raises(ValueError, match="whole_batches=True"):
        limpet.importance(model, [batch], forward=scores)


def test_detr():
    names = recipes.run("detector")
    model, (batch,) = names["model"], names["batches"]
    terms = (
        recipes.squared_gradient(model, model(image[None], labels=[labels]).loss)
        for image, labels in zip(batch["pixel_values"], batch["labels"], strict=True)
    )
    expected = reference.mean(terms, 2)
    assert_same(names["penalty"].importance(), expected, 1e-3)
    singles = [{key: values[n : n + 1] for key, values in batch.items()} for n in range(2)]
    options = {"estimator": limpet.DiagonalFisher("empirical"), "likelihood": limpet.Loss()}
    assert_same(limpet.importance(model, singles, **options), expected, 1e-3)


def test_ctc():
    names = recipes.run("ctc")
    model, (batch,) = names["model"], names["batches"]
    terms = (
        recipes.squared_gradient(model, model(**{k: v[[n]] for k, v in batch.items()}).loss)
        for n in range(3)
    )
    expected = reference.mean(terms, 3)
    assert_same(names["penalty"].importance(), expected, 1e-3)


def test_vision_and_language():
    names = recipes.run("vision_language")
    model, (batch,) = names["model"], names["batches"]
    assert all(values.any() for values in names["penalty"].importance().values())
    terms = []
    for n, patches in enumerate(batch["pixel_values"].split([4, 8])):
        example = {key: values[[n]] for key, values in batch.items()} | {"pixel_values": patches}
        terms.append(recipes.squared_gradient(model, 3 * model(**example).loss))
    actual = limpet.importance(model, [batch], limpet.DiagonalFisher("empirical"))
    assert_same(actual, reference.mean(terms, 2), 1e-3)


def test_as_many_images_as_texts_but_not_one_each():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            image_size=2, patch_size=2, num_hidden_layers=2, **sizes
        ),
        text_config=transformers.LlamaConfig(vocab_size=5, num_hidden_layers=1, **sizes),
        image_token_index=4,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    ids, images = torch.tensor([[4, 4, 1, 2], [0, 1, 2, 3], [1, 4, 3, 1]]), torch.randn(3, 3, 2, 2)
    batch = {"input_ids": ids, "pixel_values": images, "labels": ids.where(ids < 4, -100)}

    def loss(n):
        logits = model(input_ids=ids, pixel_values=images).logits[n, :-1]
        return torch.nn.functional.cross_entropy(logits, batch["labels"][n, 1:], reduction="sum")

    expected = reference.mean((recipes.squared_gradient(model, loss(n)) for n in range(3)), 3)
    actual = limpet.importance(model, [batch], limpet.DiagonalFisher("empirical"))
    assert_same(actual, expected, 1e-3)


def test_graphs():
    names = recipes.run("graphs")
    model, graphs = names["model"], names["batches"].dataset

    def each_alone():
        return torch.stack([model(graph.x, graph.edge_index).mean(0) for graph in graphs])

    assert_same(names["penalty"].importance(), recipes.softmax_fisher(model, each_alone), 1e-4)


def test_a_gaussian_policy():
    names = recipes.run("policy")
    states, actual = torch.cat(names["batches"]), names["penalty"].importance()
    means = reference.fisher(names["model"].mean, states, None, likelihood="gaussian")
    expected = {f"mean.{name}": values for name, values in means.items()}
    assert_same(actual, expected | {"log_std": torch.full((2,), 2.0)}, 1e-4)
