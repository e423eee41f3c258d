from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from limpet.errors import BadValueError, MismatchError, MissingFileError, UnreadableError
from limpet.lab import OwnData, read_experiment, resolve, run, sweep
from limpet.lab.data import DATASETS
from limpet.lab.networks.backbone import build_backbone

transformers = pytest.importorskip("transformers")

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
LABELS = np.arange(20) % 4


def saved(folder, kind="resnet"):
    """A tiny classifier and its image processor, as `save_pretrained` leaves them."""
    torch.manual_seed(0)
    config = {
        "resnet": transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]),
        "vit": transformers.ViTConfig(
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
            image_size=16,
            patch_size=8,
        ),
        "segformer": transformers.SegformerConfig(
            num_encoder_blocks=1,
            depths=[1],
            hidden_sizes=[8],
            num_attention_heads=[1],
            sr_ratios=[2],
        ),
    }[kind]
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    processor = transformers.ViTImageProcessorPil(
        size={"height": 16, "width": 16}, image_mean=[0.1, 0.5, 0.9], image_std=[0.2, 0.3, 0.4]
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def own(inputs=PIXELS):
    return OwnData({"x": inputs, "y": LABELS, "x_test": inputs, "y_test": LABELS}, permute=True)


def features_of(dataset, folder):
    backbone = build_backbone(resolve(own(), "none", backbone=folder), dataset, CPU)
    return backbone(torch.from_numpy(dataset.scaled(dataset.train_inputs)))


@pytest.mark.parametrize("kind", ["resnet", "vit", "segformer"])
@pytest.mark.parametrize(
    ("pixels", "stored"),
    [
        (PIXELS, PIXELS),
        (PIXELS, PIXELS.transpose(0, 3, 1, 2) / 255),
        (PIXELS[..., 0], PIXELS[..., 0]),
        (PIXELS[..., 0], PIXELS[..., 0].reshape(20, -1)),
    ],
    ids=["channels last", "channels first", "grey", "flat"],
)
def test_features_are_those_that_its_own_classifier_gets(tmp_path, kind, pixels, stored):
    model, processor = saved(tmp_path, kind)
    images = [Image.fromarray(each).convert("RGB") for each in pixels]
    expected = model(**processor(images, return_tensors="pt")).logits
    found = model.classifier(features_of(own(stored).load()[0], tmp_path))
    torch.testing.assert_close(found, expected)


def test_a_shipped_data_set_is_not_normalised_twice(tmp_path, cifar_dir):
    saved(tmp_path)
    cifar = DATASETS["cifar10"](cifar_dir)
    plain = replace(cifar, centre=0.0, scale=255.0)
    torch.testing.assert_close(features_of(cifar, tmp_path), features_of(plain, tmp_path))


def test_an_experiment_file_names_a_folder_beside_it(tmp_path):
    saved(tmp_path / "weights", "vit")
    np.savez(tmp_path / "images.npz", x=PIXELS[:, :10, :12], y=LABELS)
    (tmp_path / "plan.toml").write_text(
        'methods = ["ewc-exact", "kronecker"]\nbackbone = "weights"\nsteps = 2\n'
        'validation = 0\n[data]\nfile = "images.npz"\nclasses_per_task = 2\n'
    )
    results = sweep(read_experiment(tmp_path / "plan.toml"), tmp_path / "out")
    assert [len(method.final.finished) for method in results.methods] == [1, 1]


def test_changed_files_are_noticed(tmp_path):
    model, _ = saved(tmp_path)
    settings = resolve(data := own(), "none", backbone=tmp_path)
    next(model.parameters()).data += 1
    model.save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match="differs from the one"):
        run(settings, data=data)


def test_normalised_inputs_are_refused(tmp_path):
    saved(tmp_path)
    with pytest.raises(BadValueError, match="normalises images itself"):
        features_of(own(PIXELS / 64 - 2).load()[0], tmp_path)


def test_weights_are_never_unpickled_or_left_random(tmp_path):
    model, _ = saved(tmp_path)
    saved(tmp_path / "other", "vit")
    (tmp_path / "other" / "model.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(UnreadableError, match="has no weights for"):
        features_of(own().load()[0], tmp_path)

    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(BadValueError, match="Pickled weights"):
            resolve(own(), "none", backbone=path)


def test_a_name_that_is_no_folder_is_asked_of_the_hub(tmp_path, monkeypatch):
    def download(name, **_):
        if name != "someone/tiny":
            raise OSError("404")
        return tmp_path

    saved(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    fetched, local = (resolve(own(), "none", backbone=each) for each in ("someone/tiny", tmp_path))
    assert fetched.backbone_code == local.backbone_code
    with pytest.raises(MissingFileError, match=r"not a folder here.*404"):
        resolve(own(), "none", backbone="someone/tinny")
