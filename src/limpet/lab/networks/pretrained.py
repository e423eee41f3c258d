"""A pretrained image model of Transformers, from a folder or a hub. Nothing is unpickled."""

import hashlib
import math
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from limpet.errors import BadValueError, MissingFileError, MissingPackageError, UnreadableError
from limpet.lab.user_code.importing import users_folder

_CONFIG, _PREPARATION, _WEIGHTS = "config.json", "preprocessor_config.json", "model*.safetensors"
_ACCEPTED = (
    "A backbone is an image model's name on the Hugging Face Hub; a folder with its config.json "
    "and model.safetensors; or module:function, where the function returns a torch.nn.Module. "
    "Pickled weights, such as .pt and .bin files, are never read."
)
_TIMM = "timm_wrapper"  # such a model's config.json also says how images are prepared
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def locate(name: str) -> Path:
    if find_spec("transformers") is None:
        raise MissingPackageError(
            f"The backbone {name!r} needs Transformers: install limpet[transformers]."
        )
    path = users_folder() / Path(name).expanduser()
    folder = path if path.exists() else _downloaded(name)
    if not ((folder / _CONFIG).is_file() and any(folder.glob(_WEIGHTS))):
        raise BadValueError(f"The backbone {name!r} can't be used. {_ACCEPTED}")
    return folder


def files_digest(folder: Path) -> str:
    files = [each for name in (_CONFIG, _PREPARATION, _WEIGHTS) for each in folder.glob(name)]
    marks = (_file_digest(each, each.stat().st_ctime_ns, each.stat().st_size) for each in files)
    return hashlib.sha256(b"".join(sorted(marks))).hexdigest()


def load_pretrained(folder: Path, size: int | None) -> nn.Module:
    """It maps images with values from 0 to 1 to the features that its own classifier would get."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.num_labels = 0  # which keeps the model's own pooling, and empties its classifier
        kind = _headless_class(config)
        # We read the weights, since files in the folder could make Transformers load a pickle.
        weights = {k: v for file in folder.glob(_WEIGHTS) for k, v in load_file(file).items()}
        model, report = _quietly(
            lambda: kind.from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        )
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear) and layer.out_features == 0:  # as Segformer leaves it
                model.set_submodule(name, nn.Identity())
        unfilled = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if missing := sorted(unfilled & model.state_dict().keys()):
            raise ValueError(f"it has no weights for {missing[:5]}")
        colours, own_size = _preparation(folder, config)
    except Exception as error:  # Transformers and safetensors raise errors of many classes
        raise UnreadableError(
            f"The backbone in {folder} can't be loaded ({str(error).strip():.500}). {_ACCEPTED}"
        ) from error
    return _ImageFeatures(model, colours, (size, size) if size else own_size)


def _headless_class(config: Any) -> Any:
    import transformers

    if config.model_type == _TIMM:  # its classifier refuses to have no classes
        return transformers.TimmWrapperModel
    kind = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    if kind is None:
        raise ValueError(f"a {config.model_type} model does not classify images")
    return kind[0] if isinstance(kind, tuple) else kind


class _ImageFeatures(nn.Module):
    colours: Tensor

    def __init__(self, model: nn.Module, colours: Tensor, size: tuple[int, int]) -> None:
        super().__init__()
        self.model, self._size = model, size
        self.register_buffer("colours", colours)

    def forward(self, inputs: Tensor) -> Tensor:
        images = _as_images(inputs).expand(-1, 3, -1, -1)
        black, primaries = self.colours[0], self.colours[1:] - self.colours[0]
        images = torch.einsum("nchw,cd->ndhw", images, primaries) + black[:, None, None]
        if images.shape[2:] != self._size:
            images = nn.functional.interpolate(images, self._size, mode="bilinear", antialias=True)
        outputs = self.model(pixel_values=images)
        return outputs.logits if "logits" in outputs else outputs.pooler_output


def _as_images(inputs: Tensor) -> Tensor:
    """With one channel or three, on the second axis."""
    shape = tuple(inputs.shape[1:])
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
        return inputs.reshape(-1, 1, side, side)
    if len(shape) == 2:
        return inputs[:, None]
    if len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3)):
        return inputs if shape[0] in (1, 3) else inputs.movedim(3, 1)
    raise BadValueError("these are not grey or RGB images")


def _preparation(folder: Path, config: Any) -> tuple[Tensor, tuple[int, int]]:
    """What the model's image processor makes of black, red, green and blue, and their size.

    Processors rescale, normalise and swap channels, all of which these four colours determine.
    """
    from PIL import Image
    from transformers import AutoImageProcessor

    if not (folder / _PREPARATION).is_file() and config.model_type != _TIMM:
        warnings.warn(
            f"The backbone has no {_PREPARATION}, so images are normalised as is usual for "
            "ImageNet. If it expects otherwise, save its image processor beside it.",
            stacklevel=1,
        )
        colours = torch.cat([torch.zeros(1, 3), torch.eye(3)]) - torch.tensor(_IMAGENET_MEAN)
        height, width = torch.as_tensor(getattr(config, "image_size", 224)).expand(2).tolist()
        return colours / torch.tensor(_IMAGENET_DEVIATION), (height, width)
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    plain = [Image.new("RGB", (256, 256), name) for name in ("black", "red", "lime", "blue")]
    images = processor(plain, return_tensors="pt")["pixel_values"].float()
    height, width = images.shape[2:]
    return images[:, :, height // 2, width // 2].clone(), (height, width)


def _quietly(load: Callable[[], Any]) -> Any:
    """Every run would print a progress bar, and that the classifier's weights go unused."""
    from transformers.utils import logging

    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Initializing zero-element")
            return load()
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


@cache
def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[_CONFIG, _PREPARATION, _WEIGHTS]))
    except Exception as error:  # its HTTP client's errors have no built-in base
        raise MissingFileError(
            f"The backbone {name!r} is not a folder here, and could not be fetched "
            f"({error!s:.300}). {_ACCEPTED}"
        ) from error


@cache
def _file_digest(path: Path, *state: int) -> bytes:
    """`state` invalidates the cache when the file changes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
