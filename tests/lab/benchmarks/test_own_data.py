import gzip
import io
import json
import zipfile

import numpy as np
import pytest

from limpet.lab import OwnData, resolve, run
from limpet.lab.data import npz

SHORT = {"steps": 40, "hidden": 16, "rate": 0.02}


def short_run(data, method="joint", **choices):
    return run(resolve(data, method, **{**SHORT, **choices}), data=data)


def saved(folder, **arrays):
    np.savez(folder / "mes données.npz", **arrays)
    return folder / "mes données.npz"


@pytest.mark.parametrize(
    ("cut", "scenario", "classes"),
    [
        ({"classes_per_task": 2}, "task", [[3, 13], [23, 33]]),
        ({"classes_per_task": 2, "scenario": "Class-Incremental"}, "class", [[3, 13], [23, 33]]),
        ({"permute": True}, "domain", [[3, 13, 23, 33]] * 2),
    ],
)
def test_one_file_is_cut_into_tasks_that_can_be_learned(tmp_path, blobs, cut, scenario, classes):
    data = OwnData(saved(tmp_path, x=blobs[0], y=10 * blobs[1] + 3), **cut)
    record = short_run(data, tasks=2)
    assert (record["scenario"], record["classes"]) == (f"{scenario}-incremental", classes)
    # Permuted corners overlap, so no network tells them all apart. Chance is 25.
    assert record["final_accuracy"] > (50 if "permute" in cut else 90)
    text = json.dumps(record, ensure_ascii=False)
    assert tmp_path.name not in text
    assert "données" not in text


@pytest.mark.parametrize("scenario", ["task", "class", "domain"])
def test_a_file_for_each_task(blobs, scenario):
    inputs, labels = blobs
    names = np.array(["ant", "bee", "=cow", "été"])[labels]
    if scenario != "class":
        names = np.where(labels % 2, "odd", "even")
    files = [{"x": inputs[rows], "y": names[rows]} for rows in (labels < 2, labels >= 2)]
    record = short_run(OwnData(files, scenario=f"{scenario}-incremental"))
    assert record["classes"] == [sorted(set(file["y"])) for file in files]
    assert min(record["accuracy"][-1]) > 90


def test_a_penalty_works_on_tasks_of_different_sizes(blobs):
    inputs, labels = blobs
    files = [{"x": inputs[labels < 2], "y": labels[labels < 2]}, {"x": inputs, "y": labels}]
    record = short_run(OwnData(files), "kronecker", validation=0.2)
    assert (record["classes"], record["status"]) == ([[0, 1], [0, 1, 2, 3]], "finished")
    assert record["accuracy"][-1][0] > 90


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"X": x, "Y": y[:, None]},
        lambda x, y: {"images": x.astype(">f8"), "labels": y.astype(np.float32)},
        lambda x, y: {"data": np.asfortranarray(x), "target": np.eye(4)[y]},
        lambda x, y: {"x_train": x, "y_train": y.astype(np.uint8), "names": np.array([{}])},
        lambda x, y: {"trainX": x, "Train-Labels": y[None], "val_x": x, "val_y": y},
    ],
)
def test_the_same_examples_have_one_digest_however_they_are_saved(tmp_path, blobs, form):
    plain = OwnData({"x": blobs[0], "y": blobs[1]}, permute=True)
    np.savez_compressed(tmp_path / "other.npz", **form(*blobs))
    assert OwnData(tmp_path / "other.npz", permute=True).digest == plain.digest


def test_the_digest_follows_the_content_and_the_cut(tmp_path, blobs):
    inputs, labels = blobs
    path = saved(tmp_path, x=inputs, y=labels)
    first = OwnData(path, classes_per_task=2)
    others = [OwnData(path, permute=True), OwnData(path, classes_per_task=2, scale=2)]
    inputs[7, 0, 0] += 1
    others.append(OwnData(saved(tmp_path, x=inputs, y=labels), classes_per_task=2))
    assert len({resolve(each, "none") for each in [first, *others]}) == 4
    with pytest.raises(ValueError, match="has changed"):
        short_run(first)
    with pytest.raises(ValueError, match="resolved for"):
        run(resolve(first, "none"), data=others[-1])


def test_test_examples_are_the_given_ones_or_a_fifth_of_each_class(blobs):
    x, y = (100 * blobs[0].clip(0, 2.5)).astype(np.uint8), blobs[1]
    (held_out,) = OwnData({"x": x, "y": y}, permute=True).load()
    assert (np.bincount(held_out.test_labels).tolist(), held_out.scale) == ([10] * 4, 255)
    train, test = {"x": x[8:], "y": y[8:]}, {"x": x[:8], "y": y[:8]}
    apart = OwnData(train, test_files=test, permute=True)
    together = {"x_train": x[8:], "y_train": y[8:], "x_test": x[:8], "y_test": y[:8]}
    assert apart.digest == OwnData(together, permute=True).digest
    assert np.array_equal(apart.load()[0].test_inputs, x[:8])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda x, y: {"arr_0": x, "arr_1": y}, "named .'arr_0', 'arr_1'.. Name them x and y"),
        (lambda x, y: {"x": x, "images": x, "y": y}, "both 'x' and 'images'"),
        (lambda x, y: {"x": x, "y": y[1:]}, "200 examples and 'y' has 199"),
        (lambda x, y: {"x": x, "y": y / 2}, r"y\[1\] is 0.5"),
        (lambda x, y: {"x": x, "y": np.ones((200, 2))}, "one-hot"),
        (lambda x, y: {"x": x, "y": 0 * y}, "1 different labels"),
        (lambda x, y: {"x": x, "y": y.astype(object)}, "never unpickled"),
        (lambda x, y: {"x": np.where(y == 2, np.nan, 1), "y": y}, r"x\[2\] holds NaN"),
        (lambda x, y: {"x": x.astype(str), "y": y}, "real numbers"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "real numbers"),
        (lambda x, y: {"x_test": x, "y_test": y}, "only test examples"),
        (lambda x, y: {"x": x, "y": y, "x_test": x, "y_test": y + 1}, "label 4 is among its test"),
    ],
)
def test_bad_arrays_are_refused_with_the_files_name(tmp_path, blobs, form, message):
    with pytest.raises(ValueError, match=f"données.npz can't be used: .*{message}"):
        OwnData(saved(tmp_path, **form(*blobs)), permute=True)


@pytest.mark.parametrize(
    ("count", "cut", "message"),
    [
        (1, {}, "Say in one way"),
        (2, {"permute": True}, "Say in one way"),
        (1, {"classes_per_task": 3}, "4 classes can't be split into tasks of 3"),
        (1, {"permute": True, "scenario": "task-incremental"}, "can't be task-incremental"),
        (1, {"classes_per_task": 2, "first_task_classes": 3}, "tasks of 2 after a first of 3"),
        (1, {"classes_per_task": 2, "first_task_classes": 6}, "tasks of 2 after a first of 6"),
        (2, {"first_task_classes": 2}, "first_task_classes needs classes_per_task"),
        (1, {"permute": True, "image_size": 8}, "image_size is for image files"),
        (2, {"scenario": "class-incremental"}, "labels in common"),
        (2, {"test_files": "one.npz"}, "one test file for each"),
    ],
)
def test_a_cut_that_makes_no_sense_is_refused(blobs, count, cut, message):
    with pytest.raises(ValueError, match=message):
        OwnData([{"x": blobs[0], "y": blobs[1]}] * count, **cut)


def test_files_that_differ_in_form_are_refused(blobs):
    x, y = blobs
    with pytest.raises(ValueError, match=r"mixes .*\(2, 3\).*\(6,\)"):
        OwnData([{"x": x, "y": y}, {"x": x.reshape(200, 6), "y": y}])


@pytest.mark.parametrize(
    ("shape", "message"), [((2**40,), "past the limit"), ((2**30,), "holds 0")]
)
def test_a_header_that_claims_much_is_refused_before_memory_is_taken(
    tmp_path, monkeypatch, shape, message
):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    monkeypatch.delattr(npz.npy, "read_array")
    with pytest.raises(ValueError, match=message):
        OwnData(tmp_path / "large.npz", permute=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_gives_a_clear_error_or_the_right_data(tmp_path, blobs, save):
    path = tmp_path / "data.npz"
    save(path, x=blobs[0][:10], y=blobs[1][:10])
    whole, digest = path.read_bytes(), OwnData(path, permute=True).digest
    random = np.random.default_rng(0)
    broken = [b"", b"<html>404</html>", gzip.compress(whole), whole[: len(whole) // 2]]
    for place in random.integers(len(whole), size=400):
        broken.append(whole[:place] + random.bytes(1) + whole[place + 1 :])
    outcomes = set()
    for content in broken:
        path.write_bytes(content)
        try:
            outcomes.add(OwnData(path, permute=True).digest)
        except ValueError as error:
            outcomes.add(str(error).partition(":")[0])
    assert outcomes == {digest, f"{path} can't be used"}


def test_a_test_set_under_an_unknown_name_is_named(blobs):
    x, y = blobs
    with pytest.warns(UserWarning, match="A fifth .* ..x_te., .y_te.. are ignored"):
        OwnData({"x_train": x, "y_train": y, "x_te": x, "y_te": y}, permute=True)


def test_the_limit_on_classes_counts_all_files():
    arrays = {"x": np.zeros((6000, 1)), "y": np.arange(6000)}
    with pytest.raises(ValueError, match="12,000 classes in all"):
        OwnData([arrays, arrays], test_files=[arrays, arrays])


@pytest.mark.parametrize("scenario", ["task-incremental", "class-incremental"])
def test_the_first_task_may_have_more_classes(scenario):
    arrays = {"x": 3 * np.eye(7)[np.arange(70) % 7], "y": np.arange(70) % 7}
    data = OwnData(arrays, classes_per_task=2, first_task_classes=3, scenario=scenario)
    record = short_run(data)
    assert (record["classes"], record["final_accuracy"]) == ([[0, 1, 2], [3, 4], [5, 6]], 100)
    other = OwnData(arrays, classes_per_task=2, first_task_classes=5, scenario=scenario)
    assert (other.digest != data.digest, other.most_tasks) == (True, 2)
