"""The shipped model gives the accuracies that its card states."""

import runpy

import numpy as np
import pytest

import fgsm_jax
from tests.support import EPS, ROOT, read_json

pytestmark = pytest.mark.slow

FOLDER = ROOT / "pretrained/cifar10_speedrun"


def stated(suite, images):
    rows = read_json(FOLDER / "model.json")["card"]["evaluations"]
    return next(row for row in rows if row["suite"] == suite and images in row["images"])


@pytest.fixture(scope="module")
def test_set(real_data):
    config = fgsm_jax.override(fgsm_jax.compose(), {"data.dir": str(real_data)})
    return fgsm_jax.load_data(config).test


@pytest.fixture(scope="module")
def torch_model():
    pytest.importorskip("torch")
    return runpy.run_path(str(FOLDER / "model.py"))["load"]()


def torch_predictions(model, images):
    import torch

    with torch.no_grad():
        batches = torch.tensor(images).permute(0, 3, 1, 2).split(100)
        return torch.cat([model(batch).argmax(1) for batch in batches]).numpy()


def test_the_clean_accuracy_is_the_cards_in_jax_and_pytorch(test_set, torch_model):
    images, labels = test_set
    model = fgsm_jax.load(FOLDER)
    in_jax = np.concatenate([model(batch).argmax(1) for batch in np.split(images, 100)])
    in_torch = torch_predictions(torch_model, images / np.float32(255))
    for predictions in (in_jax, in_torch):
        # Rounding may turn an image that lies on a boundary.
        wanted = pytest.approx(stated("race", "test")["clean_accuracy"], abs=2e-4)
        assert np.mean(predictions == labels) == wanted


def test_images_that_break_it_in_jax_break_it_in_pytorch(test_set, torch_model):
    images, labels = test_set.part(np.arange(100))
    report = fgsm_jax.evaluate(fgsm_jax.load(FOLDER), images, labels, eps=EPS, suite="race")
    assert report.interval[0] < stated("race", "test")["robust_accuracy"] < report.interval[1]
    survives = torch_predictions(torch_model, report.adversarial) == labels
    assert survives.tolist() == report.robust.tolist()
