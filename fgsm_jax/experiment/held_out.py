"""Which images an evaluation scores, and proof that they are what they are said to be."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from fgsm_jax import sampling
from fgsm_jax.data import class_mapping, dataset, overlap, sources
from fgsm_jax.data.dataset import Dataset, Split
from fgsm_jax.errors import InputError
from fgsm_jax.models.network import Classifier

_MAX_DUPLICATE_FRACTION = 0.01


class Selection(NamedTuple):
    split: Split
    label: str
    warnings: Mapping[str, str] = {}


def whole_split(config: ConfigDict, data: Dataset) -> Split:
    return data.validation if config.eval.split == "validation" and data.validation else data.test


def select(config: ConfigDict, data: Dataset) -> Selection:
    """The first `eval.size` images, as papers use, unless they misrepresent the classes."""
    whole, role = whole_split(config, data), config.eval.split
    split = whole.part(slice(config.eval.size))
    label = f"the first {len(split.labels)} {role} images"
    if sampling.is_lopsided(split.labels, whole.labels):
        split = whole.part(sampling.fair_rows(whole.labels, len(split.labels)))
        label = f"{len(split.labels)} {role} images, drawn from every class in proportion"
    dataset.note_missing_classes(split, data.num_classes, role)
    return Selection(split, label, _check_overlap(config, split, data))


def _check_overlap(config: ConfigDict, scored: Split, data: Dataset) -> dict[str, str]:
    """Returns a warning if the user's own training split repeats many of the scored images."""
    if config.data.name in sources.NAMES or not len(data.train.labels):
        return {}
    count = int(overlap.find_duplicates(scored.images, data.train.images).sum())
    if count <= _MAX_DUPLICATE_FRACTION * len(scored.labels):
        return {}
    return {
        "training_images": f"{count} of the {len(scored.labels)} scored images are also in the "
        "data set's training split, so this is not a held-out accuracy."
    }


def check_fit(classifier: Classifier, data: Dataset) -> None:
    network, shape = classifier.network, data.test.images.shape[1:]
    # Named classes may be a subset, and test labels alone need not reach the last class.
    is_matched = data.class_names and (classifier.origin.class_names or data.listing_hash)
    is_countable = len(data.train.labels) and not is_matched
    has_other_classes = is_countable and data.num_classes != network.num_classes
    if network.image_shape != shape or has_other_classes:
        raise InputError(
            f"The model takes {network.image_shape} images of {network.num_classes} classes, and "
            f"the data have {shape} and {data.num_classes}. Set data.name to the model's data."
        )


def map_labels(data: Dataset, logit_names: Sequence[str], logit_count: int) -> Dataset:
    """Returns `data` with each label replaced by the index of its class's logit."""
    if not data.class_names or not (logit_names or data.listing_hash):
        return data
    names = data.class_names
    if not data.listing_hash and all(name.isdecimal() for name in logit_names):
        # A published set's labels are its official class numbers, which such a model names.
        names = [str(label) for label in range(data.num_classes)]
    mapping = class_mapping.map_classes_to_logits(names, logit_names, logit_count)
    test = Split(data.test.images, mapping[data.test.labels])
    validation = data.validation and Split(data.validation.images, mapping[data.validation.labels])
    return dataclasses.replace(data, test=test, validation=validation, num_classes=logit_count)


def may_have_seen(parent: Classifier, data: Dataset) -> bool:
    """Returns whether the training of `parent` may have used the validation images of `data`."""
    origin, network = parent.origin, parent.network
    if not (data.validation and data.source_split):
        return False
    if origin.has_seen(data.test.digest(), data.validation.digest()):
        return True
    if any(str(name).startswith(dataset.SOURCE_HASH_PREFIX) for name, _ in origin.trainings):
        return origin.has_seen(*data.source_split)
    # Release 0.2.0 identified data only by their pixels, which cannot be compared across sizes.
    is_resized = network.image_shape != data.outline.image_shape
    return bool(origin.trainings) and is_resized and network.num_classes == data.num_classes


def check_unseen(held_out: str | None, config: ConfigDict, data: Dataset) -> None:
    """Refuses validation images unless they have the hash of those that training `held_out`."""
    if config.eval.split == "validation" and whole_split(config, data).digest() != held_out:
        raise InputError(
            "These validation images are not known to have been held out from all of this "
            "model's training, so they may be training images. Use eval.split=test, or the "
            "data.validation_size that the model was trained with."
        )


def check_own_data(
    run: Mapping[str, Any], reported: Mapping[str, Any] | None, data: Dataset, name: str
) -> None:
    """Refuses data that only have the name of the run's own."""
    test = run["data"]["test_data"]
    is_same = data.train.digest() == run["inputs"]["training_data"]
    if test is not None:
        is_same &= data.test.digest() == test
    elif reported and reported["eval"]["split"] == "test":
        is_same &= data.test.part(slice(reported["count"])).digest() == reported["images_digest"]
    if not is_same:
        raise InputError(
            f"{name} is not the data set that this run was trained and tested on. Give that set, "
            "or any other that you mean to use, as --config.data.name."
        )
