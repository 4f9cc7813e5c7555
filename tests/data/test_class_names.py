"""Class directories meet a model's logits by name, and evaluation needs no training images."""

import dataclasses
import shutil
import sys
import types

import numpy as np
import pytest
from PIL import Image

import fgsm_jax
from fgsm_jax import InputError
from fgsm_jax.data import class_mapping, dataset, sources
from fgsm_jax.experiment import held_out
from tests import support

pytestmark = pytest.mark.usefixtures("elsewhere")

NUMBERS = [str(number) for number in range(12)]


def write_image(path, index):
    """Writes an image whose one bright pixel is at the flat `index`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * (np.arange(36) == index)).astype(np.uint8).reshape(6, 6)).save(path)


def write_classes(split, indices_by_name):
    for name, index in indices_by_name.items():
        write_image(split / name / "0.png", index)


@pytest.fixture
def score(monkeypatch, tmp_path):
    """Returns the clean accuracy of a perfect model that has 12 logits without names."""
    module = types.ModuleType("perfect")
    module.model = lambda images: 5 * images.reshape(len(images), -1)[:, :12]
    monkeypatch.setitem(sys.modules, "perfect", module)

    def compute_accuracy(path):
        fields = {"data.name": path, "data.dir": tmp_path / "cache", "eval.suites": ()}
        return fgsm_jax.evaluate_run("perfect:model", fields)["clean_accuracy"]

    return compute_accuracy


@pytest.mark.parametrize("splits", [("train", "test"), ("val",), ("",), ("archive/data/val",)])
def test_numbered_directories_are_in_numeric_order_in_any_layout(splits, score, tmp_path):
    for split in splits:
        write_classes(tmp_path / "set" / split, {name: int(name) for name in NUMBERS})
    assert score(tmp_path / "set") == 1


@pytest.mark.parametrize("seed", range(5))
def test_any_subset_of_numbered_directories_names_its_logits(seed, score, tmp_path):
    rng = np.random.default_rng(seed)
    indices = rng.permutation(12)[: rng.integers(1, 12)]
    write_classes(tmp_path / "set", {f"{index:0{rng.integers(1, 4)}}": index for index in indices})
    assert score(tmp_path / "set") == 1


def test_names_that_cannot_be_matched_are_refused_with_both_counts(score, tmp_path):
    write_classes(tmp_path / "set/val", {"n01440764": 0, "n02102040": 5, "train": 9})
    for path in ("set", "set/val"):
        with pytest.raises(InputError, match=r"3 classes, and the model has 12 logits"):
            score(tmp_path / path)


@pytest.mark.parametrize("seed", range(4))
def test_any_naming_and_order_gives_a_named_models_accuracy(seed, trained, tmp_path):
    rng = np.random.default_rng(seed)
    words = [*map(str, range(3, 13)), "été", "Dog", "a b", "zebra", "class_10", "class_2"]
    names = tuple(rng.permutation(words[:10] if seed == 0 else words)[:10].tolist())
    origin = dataclasses.replace(trained.classifier.origin, class_names=names)
    fgsm_jax.export(dataclasses.replace(trained.classifier, origin=origin), "export")
    images, labels = fgsm_jax.load_data(trained.config).test.part(slice(40))
    kept = np.flatnonzero(np.isin(labels, rng.permutation(10)[: 10 - 2 * seed]))
    for index in kept:
        name = names[labels[index]].swapcase() if seed % 2 else names[labels[index]]
        (tmp_path / "set" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index, ..., 0]).save(tmp_path / "set" / name / f"{index}.png")
    fields = {"data.name": "set", "data.dir": "cache", "eval.suites": ()}
    is_correct = np.asarray(trained.classifier(images).argmax(axis=1)) == labels
    assert fgsm_jax.evaluate_run("export", fields)["clean_accuracy"] == is_correct[kept].mean()

    write_classes(tmp_path / "set", {"unknown class": 0})
    with pytest.raises(InputError, match="'unknown class' is not one of the classes"):
        fgsm_jax.evaluate_run("export", fields | {"data.image_size": 8})


def test_a_published_sets_numbers_meet_a_model_of_numbered_directories():
    split = dataset.Split(np.zeros((3, 6, 6, 1)), np.arange(3))
    published = dataset.Dataset(split, split, 3, class_names=("plane", "car", "bird"))
    assert held_out.map_labels(published, ("2", "0", "1"), 3).test.labels.tolist() == [1, 2, 0]


def test_names_that_differ_only_in_case_are_never_merged():
    assert class_mapping.match_class_names(["a", "A"], ["A", "a"], "").tolist() == [1, 0]
    with pytest.raises(InputError, match="matches several"):
        class_mapping.match_class_names(["AB"], ["Ab", "ab"], "")


def test_a_test_split_may_respell_a_class_or_leave_it_empty(tmp_path):
    write_classes(tmp_path / "set/train", {"ant": 0, "cat": 1, "dog": 2})
    write_classes(tmp_path / "set/test", {"Dog": 2, "cat": 1})
    (tmp_path / "set/test/ant").mkdir()
    images, labels = sources.load("set", "cache").test
    assert labels.tolist() == images.reshape(2, -1).argmax(axis=1).tolist() == [1, 2]
    shutil.rmtree(tmp_path / "set/train")
    (tmp_path / "set/test/Dog").rename(tmp_path / "set/test/dog")
    assert sources.load("set", "cache", needs_train=False).test.labels.tolist() == [1, 2]
    with pytest.raises(InputError, match=r"set has no train folder"):
        sources.load("set", "cache")


@pytest.mark.parametrize("names", [("x_test", "y_test"), ("val_images", "val_labels"), ("x", "y")])
def test_a_file_of_test_arrays_alone_is_evaluated(names, trained):
    test = fgsm_jax.load_data(trained.config).test.part(slice(32))
    np.savez("test.npz", **dict(zip(names, test, strict=True)))
    results = fgsm_jax.evaluate_run(trained.workdir, {"data.name": "test.npz"}, out="out")
    assert results["robust_accuracy"] == trained.robust_accuracy
    with pytest.raises(InputError, match="lack x_train"):
        fgsm_jax.train(support.tiny({"data.name": "test.npz"}), "run")


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (
            "LOC_val_solution.csv",
            "ImageId,PredictionString\nv1,n02 1 2 3 4 n02 5 6 7 8\nv0,n01 1 \n",
        ),
        (
            "ILSVRC/Data/CLS-LOC/val.csv",
            "\ufeffLabel;File;\r\nn01;val/v0.png;\r\nn02;v1.png;\r\n;;",
        ),
        ("ILSVRC/Data/CLS-LOC/val/any.csv", '"v0.png", "n01"\n\n"v1.png", "n02"'),
        ("ILSVRC/Data/CLS-LOC/val_labels.csv", ",id,class\n0,v0,n01\n1,v1,n02\n"),
    ],
)
def test_a_flat_split_takes_its_labels_from_a_csv_file(path, text, tmp_path):
    root = tmp_path / "set/ILSVRC/Data/CLS-LOC"
    write_classes(root / "train", {"n01": 0, "n02": 1})
    for index in range(2):
        write_image(root / f"val/v{index}.png", index)
        write_image(root / f"test/t{index}.png", 9)
    (root / "test_sample_submission.csv").write_text("ImageId,label\nt0,n01\nt1,n01\n")
    with pytest.raises(InputError, match="are in no class"):
        sources.load("set", "cache")
    (tmp_path / "set" / path).write_bytes(text.encode())
    for name in ("set", str(root)):
        images, labels = sources.load(name, "cache").test
        assert labels.tolist() == images.reshape(2, -1).argmax(axis=1).tolist() == [0, 1]
    write_image(root / "val/v2.png", 0)
    with pytest.raises(InputError, match=r"gives no class for v2\.png"):
        sources.load("set", "cache")


@pytest.mark.parametrize("is_val_flat", [False, True])
@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("set/test_predictions.csv", "id,label\nt0,b"),
        ("set/test.csv", "id,prediction\nt0,b"),
        ("latest.csv", "id,label\nt0,b"),
        ("set/test.csv", "id,width,height\nt0,6,6"),
        ("set/test.csv", "id,label\nt0,"),
    ],
)
def test_a_csv_file_without_true_labels_leaves_the_test_split_unlabelled(
    path, text, is_val_flat, tmp_path
):
    write_classes(tmp_path / "set/train", {"a": 0, "b": 1})
    write_image(tmp_path / ("set/val/v0.png" if is_val_flat else "set/val/a/v0.png"), 0)
    write_image(tmp_path / "set/test/t0.png", 1)
    (tmp_path / "set/val.csv").write_text("v0.png,a")
    (tmp_path / path).write_text(text)
    assert sources.load("set", "cache").test.labels.tolist() == [0]
