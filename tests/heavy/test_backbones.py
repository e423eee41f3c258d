"""The lab on published image models, which are downloaded from the Hugging Face Hub."""

import tomllib

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from limpet.lab import OwnData, read_experiment, resolve, run, sweep
from limpet.lab.networks.backbone import build_backbone
from tests.lab.test_examples import blocks

RESNET, DINO = "microsoft/resnet-50", "facebook/dinov2-small"


def crops(side, each):
    """Of two photographs, a temple and a flower, and of both upside down."""
    photos = load_sample_images().images
    corners = np.random.default_rng(0).integers(100, 200, (each, 2))
    return np.stack(
        [
            photo[top : top + side, 100 + left : 100 + left + side]
            for photo in (*photos, *(photo[::-1] for photo in photos))
            for top, left in corners
        ]
    )


def test_a_resnets_features_give_its_own_logits():
    images = crops(224, 1)
    data = OwnData(
        {"x": images, "y": range(4), "x_test": images, "y_test": range(4)}, classes_per_task=2
    )
    (dataset,) = data.load()
    backbone = build_backbone(resolve(data, "none", backbone=RESNET), dataset, torch.device("cpu"))
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    processor = transformers.AutoProcessor.from_pretrained(RESNET, do_resize=False)
    with torch.no_grad():
        expected = model(**processor(list(images), return_tensors="pt")).logits
        found = model.classifier(backbone(torch.from_numpy(dataset.scaled(images))))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backbone", [RESNET, DINO])
@pytest.mark.parametrize("frozen", [True, False])
def test_two_photographs_are_told_apart(backbone, frozen):
    data = OwnData({"x": crops(128, 10), "y": np.arange(40) // 10}, classes_per_task=2)
    settings = resolve(
        data,
        "ewc-exact",
        backbone=backbone,
        freeze_backbone=frozen,
        backbone_size=56,
        rate=1e-2 if frozen else 1e-4,
        steps=10,
        max_examples=4,
    )
    assert run(settings, data=data)["final_accuracy"] >= 75


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(50):
        (folder := tmp_path / f"photos/{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (28, 28), (25 * (number % 10), number, 0)).save(folder / f"{number}.png")
    (block,) = (block for block in blocks("own-models.md", "toml") if "backbone" in block)
    short = {"methods": "replay", "seeds": 1, "strengths": 1, "steps": 200}
    experiment = read_experiment(tomllib.loads(block), **short)
    assert sweep(experiment, "out")["replay"].accuracy.mean > 30
