"""`evaluate` takes examples as PyTorch's data classes, and other iterables, provide them."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import fgsm_jax
from fgsm_jax import InputError, evaluate
from tests.support import linear_problem

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, Subset, TensorDataset  # noqa: E402

MODEL, IMAGES, LABELS, RADII = linear_problem(21)
EPS = float(np.median(RADII[1:])) * 1.001
DATASET = TensorDataset(torch.tensor(IMAGES).permute(0, 3, 1, 2), torch.tensor(LABELS))
IMAGE_BATCHES, LABEL_BATCHES = (np.split(array, [10, 20]) for array in (IMAGES, LABELS))
FORMS = {
    "dataset": lambda: [DATASET],
    "subset": lambda: [Subset(DATASET, range(21))],
    "loader": lambda: [DataLoader(DATASET, batch_size=10)],
    "generator": lambda: [zip(IMAGE_BATCHES, LABEL_BATCHES, strict=True)],
    "one-hot": lambda: [list(zip(IMAGES, np.eye(2)[LABELS], strict=True))],
    "pair": lambda: [(IMAGES, LABELS)],
    "dictionaries": lambda: [[{"image": x, "label": y} for x, y in DATASET]],
    "two lists": lambda: [IMAGE_BATCHES, LABEL_BATCHES],
    "list of images": lambda: [list(IMAGES), LABELS.tolist()],
}


@pytest.mark.parametrize("make_arguments", FORMS.values(), ids=FORMS)
def test_each_form_gives_the_closed_form(make_arguments):
    report = evaluate(MODEL, *make_arguments(), eps=EPS, suite="fgsm")
    np.testing.assert_array_equal(report.robust, RADII > EPS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([IMAGES], "labels is missing"),
        ([IMAGE_BATCHES], "labels is missing"),
        ([DATASET, LABELS], "TensorDataset"),
        ([DataLoader(DATASET, batch_size=10), LABELS], "pass only a Dataset"),
        ([[]], "empty"),
        ([[(IMAGES[0], 0), (IMAGES[0, :5], 0)]], "Resize all images"),
        ([[(IMAGES * 4 - 2, LABELS)]], "already normalised"),
    ],
)
def test_unusable_forms_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(MODEL, *arguments)


def test_a_datasets_classes_meet_the_logits_by_name(trained):
    names = tuple("jihgfedcba")
    origin = dataclasses.replace(trained.classifier.origin, class_names=names)
    classifier = dataclasses.replace(trained.classifier, origin=origin)
    images, labels = fgsm_jax.load_data(trained.config).test.part(slice(32))

    class ImageFolder(list):
        classes = sorted(names)

    pairs = zip(images[..., 0], 9 - labels, strict=True)
    dataset = ImageFolder((Image.fromarray(image), label) for image, label in pairs)
    assert evaluate(classifier, dataset, eps=0).clean_accuracy == trained.clean_accuracy > 0.3
