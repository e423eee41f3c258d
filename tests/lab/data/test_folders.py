import io
import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from limpet.errors import ArgumentError, MismatchError, UnreadableError
from limpet.lab import OwnData, resolve, run
from limpet.lab.data import image_files

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COLOURS = {"c1": (200, 0, 0), "c2": (0, 200, 0), "c10": (0, 0, 200), "c11": (200, 200, 0)}


def write_classes(root, count=5, colours=COLOURS, size=(6, 4)):
    """Each class is a colour, under noise."""
    random = np.random.default_rng(count)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 50, (*size[::-1], 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


def digest(*files, **options):
    return OwnData(*files, permute=True, **options).digest


def read_back(tmp_path, image, name="image.png", image_size=None, **saving):
    """What a network sees of one image, times 255."""
    for label in "ab":
        (tmp_path / label).mkdir(parents=True)
        image.save(tmp_path / label / name, **saving)
    (data,) = OwnData(tmp_path, test_files=tmp_path, permute=True, image_size=image_size).load()
    return 255 * data.scaled(data.train_inputs)[0]


def test_a_folder_is_learned_in_the_natural_order_of_its_classes(tmp_path):
    data = OwnData(write_classes(tmp_path, 10), classes_per_task=2)
    record = run(resolve(data, "ewc-exact", steps=20, rate=0.01, hidden=16), data=data)
    assert record["classes"] == [["c1", "c2"], ["c10", "c11"]]
    assert record["accuracy"][-1] == [100, 100]
    (by_text,) = OwnData(tmp_path, classes_per_task=2, class_order="text").load()
    assert by_text.names == ("c1", "c10", "c11", "c2")


def test_each_image_keeps_its_label(tmp_path):
    (data,) = OwnData(write_classes(tmp_path), permute=True).load()
    assert (data.train_inputs.shape, data.test_inputs.shape) == ((16, 3, 4, 6), (4, 3, 4, 6))
    colours = np.array([COLOURS[data.names[label]] for label in data.train_labels])
    assert np.array_equal(data.train_inputs.read().mean((2, 3)) > 100, colours > 100)


def test_litter_names_and_depth_change_nothing(tmp_path):
    root = write_classes(tmp_path / "clean")
    clean = digest(root)
    root = root.rename(tmp_path / "mes données [2]")
    for litter in (".DS_Store", "c1/._0.png", "c1/Thumbs.db", "__MACOSX/c1/0.png", "README.md"):
        (root / litter).parent.mkdir(exist_ok=True, parents=True)
        (root / litter).write_bytes(b"\0")
    shutil.copytree(root / "c2", root / ".ipynb_checkpoints")
    (root / "empty").mkdir()
    (root / "c1/0.png").rename(root / "c1/Z.PNG")
    (root / "c2/more").mkdir()
    (root / "c2/1.png").rename(root / "c2/more/really a png.JPEG")
    (root / "c2/more/up").symlink_to(root)
    assert digest(root) == clean
    assert digest(tmp_path) == clean  # wrapped in another folder


def test_files_that_may_be_lost_examples_are_named(tmp_path):
    clean = digest(write_classes(tmp_path))
    (tmp_path / "c1/phone.heic").write_bytes(b"\0")
    shutil.copy(tmp_path / "c1/0.png", tmp_path / "loose.png")
    with pytest.warns(UserWarning, match=r"2 of its files, such as \['c1/phone.heic', 'loose.png'"):
        assert digest(tmp_path) == clean


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("Training", "Validation"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("data/trainSet", "data/val"),
    ],
)
def test_parts_are_found_under_their_usual_names(tmp_path, train, test):
    apart = write_classes(tmp_path / train, 3), write_classes(tmp_path / test, 2)
    (data,) = OwnData(tmp_path, permute=True).load()
    assert (len(data.train_labels), len(data.test_labels), data.names) == (12, 8, tuple(COLOURS))
    assert digest(tmp_path) == digest(apart[0], test_files=apart[1])


@pytest.mark.parametrize(("other", "tested"), [("val", 8), ("test", 4)])
def test_a_part_that_is_not_used_is_named(tmp_path, other, tested):
    write_classes(tmp_path / "train")
    if other == "val":
        write_classes(tmp_path / "test", 2)
        write_classes(tmp_path / "val", 3)
    else:  # without labels, as in a competition
        shutil.copytree(tmp_path / "train/c1", tmp_path / "test")
    with pytest.warns(UserWarning, match=f"such as .'{other}/"):
        (data,) = OwnData(tmp_path, permute=True).load()
    assert len(data.test_labels) == tested


def test_a_class_may_be_called_train_or_have_accents(tmp_path):
    names = ["bullet train", "test tube", "train", unicodedata.normalize("NFD", "été")]
    write_classes(tmp_path, colours=dict(zip(names, COLOURS.values(), strict=True)))
    assert OwnData(tmp_path, permute=True).load()[0].names == (*names[:3], "été")


def test_folders_of_domains_are_tasks_and_not_classes(tmp_path):
    domains = [write_classes(tmp_path / name) for name in ("photo", "sketch")]
    with pytest.warns(UserWarning, match="taken to be .'photo', 'sketch'.*list them as files"):
        digest(tmp_path)
    data = OwnData(domains, scenario="domain-incremental")
    assert run(resolve(data, "joint", steps=2), data=data)["classes"] == [list(COLOURS)] * 2


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (2, 2), 77), "a.bmp", [77]),
        (Image.new("1", (2, 2), 1), "a.png", [255]),
        (Image.new("I;16", (2, 2), 1000), "a.png", [1000 / 257]),
        (Image.new("I;16", (2, 2), 1000), "a.pgm", [1000 / 257]),
        (Image.new("I;16B", (2, 2), 1000), "a.tif", [1000 / 257]),
        (Image.new("LA", (2, 2), (0, 0)), "a.png", [255]),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "a.png", [255, 204, 204]),
        (Image.new("RGB", (2, 2), (0, 51, 102)).quantize(), "a.GIF", [0, 51, 102]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "a.tiff", [0, 255, 255]),
    ],
)
def test_every_mode_is_read_as_it_is_shown(tmp_path, image, name, expected):
    assert read_back(tmp_path, image, name)[:, 0, 0] == pytest.approx(expected, abs=1e-3)


def test_a_photo_is_turned_upright_and_its_middle_is_kept(tmp_path):
    pixels = np.zeros((64, 128), np.uint8)
    pixels[:, :64] = 255  # the left half, which is the top once it is turned
    pixels[:, :16] = pixels[:, -16:] = 128
    exif = Image.Exif()
    exif[0x0112] = 6
    (seen,) = read_back(tmp_path, Image.fromarray(pixels), "a.jpg", image_size=8, exif=exif)
    assert (seen[:3].min(), seen[5:].max()) == pytest.approx((255, 0), abs=3)


@pytest.mark.parametrize(
    ("sizes", "image_size", "shape"),
    [
        ([(6, 4), (9, 12), (30, 20)], None, (9, 9)),
        ([(300, 260)], None, (224, 224)),
        ([(6, 4), (9, 12)], "5x7", (5, 7)),
    ],
)
def test_mixed_sizes_and_modes_come_to_one_shape(tmp_path, monkeypatch, sizes, image_size, shape):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(image_files, "_THREADED_FILE_BYTES", 0)
    for label, mode in (("grey", "L"), ("white", "RGB")):
        (tmp_path / label).mkdir()
        for number, size in enumerate(sizes):
            Image.new(mode, size, label).save(tmp_path / label / f"{number}.png")
    (data,) = OwnData(tmp_path, test_files=tmp_path, permute=True, image_size=image_size).load()
    expected = np.array([128, 255])[data.train_labels].reshape(-1, 1, 1, 1) + np.zeros((3, *shape))
    assert np.array_equal(data.train_inputs.read(), expected)


def test_all_broken_images_are_named_at_once(tmp_path):
    write_classes(tmp_path)
    whole = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(whole, "JPEG")
    (tmp_path / "c1/cut.jpg").write_bytes(whole.getvalue()[:-500])
    (tmp_path / "c1/empty.png").write_bytes(b"")
    (tmp_path / "c2/page.jpg").write_bytes(b"<html>404</html>")
    Image.new("F", (2, 2)).save(tmp_path / "c2/real.tif")
    with pytest.raises(UnreadableError, match=r"cut.jpg.*empty.png.*page.jpg.*real.tif.*range"):
        digest(tmp_path)
    (tmp_path / "c1/link.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UnreadableError, match=r"link.png.*broken link"):
        digest(tmp_path)


def test_changed_images_are_noticed_before_and_during_a_run(tmp_path):
    data = OwnData(write_classes(tmp_path), permute=True)
    (loaded,) = data.load()
    path, before = tmp_path / "c1/0.png", (tmp_path / "c1/0.png").stat()
    Image.new("RGB", (6, 4)).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(MismatchError, match="has changed"):
        data.load()
    with pytest.raises(MismatchError, match=r"0.png has changed"):
        loaded.train_inputs.read(), loaded.test_inputs.read()
    digests = {data.digest, digest(tmp_path), digest(tmp_path, image_size=3)}
    path.rename(tmp_path / "c2/relabelled.png")
    assert len(digests | {digest(tmp_path)}) == 4


def test_only_so_much_is_kept_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "CACHED_BYTES", 3 * 72)
    (data,) = OwnData(write_classes(tmp_path), permute=True).load()
    first, opened, real_open = data.train_inputs.read(), [], Image.open
    monkeypatch.setattr(Image, "open", lambda *a, **k: opened.append(1) or real_open(*a, **k))
    assert np.array_equal(data.train_inputs.read(), first)
    assert len(opened) == len(first) - 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "a folder with no images. Give each class a folder"),
        (["a.npz"], "no images, only such as 'a.npz'.*Name .npz files one by one"),
        (["cat.1.png", "dog.1.png"], "'cat.1.png' have no class"),
        (["train/1.png", "test/1.png"], r"\['test', 'train'\] have no class"),
        (["train_a/cat/1.png", "train_b/cat/1.png"], "several of its folders"),
        (["train/a/1.png", "train/b/1.png", "test/A/1.png"], "'A' is among its test examples"),
    ],
)
def test_a_folder_of_another_layout_is_told_what_is_expected(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(tmp_path / name, "PNG")
    with pytest.raises(ArgumentError, match=message):
        digest(tmp_path)
