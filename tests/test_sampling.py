"""Any order of the data gives the monitor, a cut and an evaluation a fair sample."""

import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import sampling
from tests.support import Small, tiny


def ordered_labels(seed):
    """Classes of unequal sizes: sorted, in turns, in blocks or shuffled."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(2, 12)
    labels = np.repeat(np.arange(classes), rng.integers(100, 400, classes))
    in_turns = np.arange(len(labels)) // rng.choice([1, 2, 16]) % classes
    return [labels, labels[::-1], in_turns, rng.permutation(labels)][seed % 4]


@pytest.mark.parametrize("seed", range(40))
def test_each_class_gets_its_share_to_within_one_image(seed):
    labels = ordered_labels(seed)
    count = int(np.random.default_rng(seed).integers(1, len(labels)))
    rows = sampling.fair_rows(labels, count)
    shares = count * np.bincount(labels) / len(labels)
    assert len(set(rows)) == count
    assert np.abs(np.bincount(labels[rows], minlength=len(shares)) - shares).max() <= 1


def test_no_part_of_a_class_is_preferred():
    rows = sampling.fair_rows(np.zeros(10_000, int), 400)
    assert abs((rows % 2).mean() - 0.5) < 0.08 and abs(rows.mean() - 5000) < 500


@pytest.mark.parametrize("seed", range(12))
def test_any_order_is_cut_fairly_and_a_shuffled_one_is_left_alone(seed):
    labels = ordered_labels(seed)
    images = np.zeros((len(labels), 5, 5, 1), np.uint8)
    config = tiny({"data.train_size": 96, "data.validation_size": 96})
    data = fgsm_jax.load_data(config, (images, labels, images, labels))
    shares = np.bincount(labels) / len(labels)
    for split in (data.train, data.validation):
        assert np.abs(np.bincount(split.labels, minlength=len(shares)) / 96 - shares).max() < 0.17
    if seed % 4 == 3:
        np.testing.assert_array_equal(data.train.labels, labels[:96])


@pytest.mark.parametrize(
    "labels", [np.arange(512) % 2, np.arange(512) // 256], ids=["turns", "sorted"]
)
def test_identical_images_of_two_classes_score_a_half(labels, tmp_path):
    images = np.full((512, 8, 8, 1), 128, np.uint8)
    changes = {"model.name": Small, "data.train_size": None, "monitor.size": 256, "train.epochs": 1}
    run = fgsm_jax.train(tiny(changes), tmp_path, data=(images, labels, images, labels))
    assert run.history[0]["clean_accuracy"] == run.clean_accuracy == 0.5
