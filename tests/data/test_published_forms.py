"""Data sets in the forms in which people get them, and files that claim too much or are cut."""

import io
import os
import pickle
import shutil
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from fgsm_jax import InputError, files
from fgsm_jax.data import cifar, sources
from fgsm_jax.errors import import_extra
from tests import support

X, Y, X_TEST, Y_TEST = support.random_data(6, classes=2)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")


def write_split(folder, images, labels, inner=""):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        save(folder / f"n{label}" / inner / f"{row}.png", image)


def load(path):
    return sources.load(str(path), str(path.parent / "cache"))


def assert_loads(path):
    data = load(path)
    for found, expected in zip((*data.train, *data.test), (X, Y, X_TEST, Y_TEST), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "val"), ("Train", "Test"), ("training", "validation"), ("v2/train", "v2/valid")],
)
def test_the_usual_names_of_folders(train, test, tmp_path):
    write_split(tmp_path / "set" / train, X, Y)
    write_split(tmp_path / "set" / test, X_TEST, Y_TEST)
    for extra in ("LICENSE", "get.sh", "n0/meta.yaml", "n0/boxes.mat"):
        (tmp_path / "set" / train / extra).write_text("-")
    assert_loads(tmp_path / "set")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_tiny_imagenet_as_unzipped(ending, tmp_path, capsys):
    root = tmp_path / "tiny-imagenet-200"
    write_split(root / "train", X, Y, "images")
    (root / "train/n0/n0_boxes.txt").write_text("0.png\t0\t0\t7\t7")
    for row, image in enumerate(X_TEST):
        save(root / f"val/images/val_{row}.JPEG", image)
        save(root / f"test/images/test_{row}.JPEG", 255 - image)
    lines = (f"val_{row}.JPEG\tn{label}\t0\t0\t7\t7{ending}" for row, label in enumerate(Y_TEST))
    (root / "val/val_annotations.txt").write_bytes("".join(lines).encode())
    assert_loads(root)
    assert "val serves as the test set" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        "X_train Y_train X_test Y_test",
        "train_images train_labels test_images test_labels",
        "x_train y_train x_val y_val",
        "trainX trainY testX testY",
    ],
)
def test_the_usual_names_of_arrays(names, tmp_path):
    arrays = dict(zip(names.split(), (X, Y[:, None], X_TEST, Y_TEST[:, None]), strict=True))
    np.savez(tmp_path / "set.npz", **arrays, classes=np.array([{"a": 1}]), val_labels=Y[:2])
    assert_loads(tmp_path / "set.npz")


RELEASE = cifar.RELEASES["cifar10"]._replace(
    url="http://127.0.0.1:9/cifar.tar.gz",
    train_files={"data_batch_1.bin": 4},
    test_files={"test_batch.bin": 4},
)


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_python_version_of_cifar_loads_unpacked_or_not(protocol, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
    batch = {b"data": pixels.reshape(4, -1), b"labels": [3, 1, 4, 9], b"filenames": [b"a"] * 4}
    (folder := tmp_path / "unpacked/cifar-10-batches-py").mkdir(parents=True)
    for name in ("data_batch_1", "test_batch"):
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(folder, folder.name)
    for place in (folder, folder.parent, tmp_path):
        loaded = cifar.load(RELEASE, place)
        np.testing.assert_array_equal(loaded.test.images, pixels.transpose(0, 2, 3, 1))
        assert loaded.train.labels.tolist() == [3, 1, 4, 9]


def test_a_cifar_batch_that_holds_code_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(InputError, match="not plain data"):
        cifar.load(RELEASE, tmp_path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("highest", [255, 1023, 4095, 16383])
def test_16_bit_files_that_use_fewer_bits_are_refused_with_their_range(highest, tmp_path):
    images = np.full((2, 8, 8), highest, np.uint16)
    for split in ("train", "test"):
        write_split(tmp_path / "set" / split, images, [0, 1])
    with pytest.raises(InputError, match=f"0 to {highest} of the range 0 to 65535"):
        load(tmp_path / "set")
    save(tmp_path / "set/train/n1/bright.png", np.full((8, 8), 65535, np.uint16))
    assert load(tmp_path / "set").train.images.max() == 255


def test_a_small_npz_that_claims_terabytes_is_refused(tmp_path):
    np.savez(tmp_path / "set.npz", y_train=Y, x_test=X_TEST, y_test=Y_TEST)
    header = io.BytesIO()
    shape = (10**10, 32, 32, 3)
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "set.npz", "a") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(InputError, match="30,720,000,000,000 bytes, over the limit"):
        load(tmp_path / "set.npz")


@pytest.mark.parametrize("kind", ["folder", "npz"])
def test_a_cut_cache_is_rebuilt_and_a_killed_decode_is_cleared(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_LARGEST_NPZ_IN_MEMORY", 1000)
    write_split(tmp_path / "folder/train", X, Y)
    write_split(tmp_path / "folder/test", X_TEST, Y_TEST)
    with (tmp_path / "npz").open("wb") as file:
        np.savez(file, x_train=X, y_train=Y, x_test=X_TEST, y_test=Y_TEST)
    assert_loads(tmp_path / kind)
    for path in tmp_path.glob("cache/decoded/*/*.npy"):
        path.write_bytes(path.read_bytes()[:140])
    (leftover := tmp_path / "cache/decoded/other/tmp1234").mkdir(parents=True)
    assert_loads(tmp_path / kind)
    assert not leftover.exists()


def test_a_decode_that_the_disk_cannot_hold_is_refused_at_once(tmp_path, monkeypatch):
    write_split(tmp_path / "set/train", X, Y)
    write_split(tmp_path / "set/test", X_TEST, Y_TEST)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(files.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="Decoding 6 images needs"):
        load(tmp_path / "set")
    assert not list(tmp_path.glob("cache/decoded/*/*"))


def test_a_broken_extra_gets_a_message(tmp_path, monkeypatch):
    (tmp_path / "clashing.py").write_text("import numpy\nnumpy.long_gone\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(InputError, match=r"fails to import \(AttributeError.*Run: repair it"):
        import_extra("clashing", "repair it")


@pytest.mark.parametrize("images", [X // 16, X / 4095.0])
def test_arrays_on_a_smaller_scale_are_refused(images, tmp_path):
    np.savez(tmp_path / "set.npz", x_train=images, y_train=Y, x_test=images, y_test=Y)
    with pytest.raises(InputError, match="span only 0 to"):
        load(tmp_path / "set.npz")
