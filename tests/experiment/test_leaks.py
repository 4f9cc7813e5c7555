"""Images that were trained on are not scored as held-out ones."""

import itertools

import numpy as np
import pytest
from PIL import Image

import fgsm_jax
from fgsm_jax import InputError, train
from fgsm_jax.data import overlap
from tests import support
from tests.support import Small, tiny

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.mark.parametrize("leak_count", [1, 100])
def test_extra_data_with_any_test_image_are_refused(leak_count):
    data = support.random_data(10_000)
    extra = data[2][:leak_count] / 255, data[3][:leak_count]
    with pytest.raises(InputError, match=f"holds {leak_count} of the test images"):
        fgsm_jax.load_data(tiny({"data.extra": lambda: extra, "eval.size": 100}), data)


def test_blank_images_and_equal_middle_rows_are_no_duplicates():
    images = support.random_data(3)[0]
    images[0] = 7
    reference = images.copy()
    reference[1, 0, 0] += 1
    assert overlap.find_duplicates(images, reference).tolist() == [False, False, True]


def test_a_test_split_that_repeats_training_images_is_recorded():
    images, labels, _, _ = support.random_data(128)
    config = tiny({"model.name": Small, "monitor.size": 0, "train.epochs": 1})
    run = train(config, "run", data=(images, labels, images[:32], labels[:32]))
    assert "32 of the 32 scored images" in run.results["warnings"]["training_images"]


@pytest.mark.parametrize("parent_size", [0, 100])
@pytest.mark.slow_after_first
def test_fine_tuning_at_another_size_keeps_track_of_the_validation_images(parent_size):
    fields = {"train.epochs": 1, "monitor.size": 0}
    train(tiny(fields | {"data.validation_size": parent_size}), "parent")
    fgsm_jax.export("parent", "export")
    fields |= {"data.image_size": 16, "eval.split": "validation", "model.init_from": "export"}
    with pytest.raises(InputError, match="held out"):
        train(tiny(fields | {"data.validation_size": 200}), "child")
    if parent_size:
        run = train(tiny(fields | {"data.validation_size": parent_size}), "child")
        assert "validation" in run.results["images"]


def test_a_parent_of_release_0_2_is_not_trusted_at_another_size():
    fields = {"data.image_size": 16, "eval.split": "validation", "data.validation_size": 100}
    fields |= {"model.init_from": support.ROOT / "tests/formats/2/workdir"}
    with pytest.raises(InputError, match="held out"):
        train(fgsm_jax.override(fgsm_jax.compose("digits"), fields), "child")


def test_an_evaluation_writes_nothing_into_an_export(trained, tmp_path):
    np.savez(private := tmp_path / "private.npz", **support.digits_arrays())
    export = fgsm_jax.export(trained.workdir, "export")
    before, fields = support.snapshot(export), {"data.name": private, "eval.suites": ()}
    fgsm_jax.evaluate_run(export, fields)
    with pytest.raises(InputError, match="inside the export"):
        fgsm_jax.evaluate_run(export, fields, out=export / "results")
    assert support.snapshot(export) == before and list(tmp_path.glob("runs/*/evaluations/*"))


def test_directories_are_told_apart_by_their_names_at_any_size(tmp_path):
    def load_split(name, size):
        fields = {"data.name": name, "data.image_size": size, "data.dir": "cache"}
        config = tiny(fields | {"data.train_size": None, "data.validation_size": 2})
        return fgsm_jax.load_data(config).source_split

    def write_image(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 200).save(path)

    for name, split, label, index in itertools.product(
        ("pets", "cars"), ("train", "test"), "ab", "012"
    ):
        write_image(tmp_path / name / split / f"{name}_{label}" / f"{index}.png")
    source, cut = load_split("pets", 8)
    assert load_split("pets", 16) == (source, cut) and load_split("cars", 8)[0] != source
    write_image(tmp_path / "pets/train/pets_a/new.png")
    grown_source, grown_cut = load_split("pets", 16)
    assert grown_source == source and grown_cut != cut
