"""Any image classification set of tensorflow-datasets."""

import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from fgsm_jax.data import decoded
from fgsm_jax.data.dataset import Dataset, Split
from fgsm_jax.errors import InputError, import_extra

_INSTALL = "pip install '.[tfds]' in the fgsm_jax checkout"
_INSTALL_TENSORFLOW = "pip install '.[tensorflow]' in the fgsm_jax checkout"
# House numbers vary too much in colour for their handedness to be measured.
_WRITING = r"svhn|[ek]?mnist|omniglot"


def load(name: str, data_dir: str | None, resize: decoded.Resize, cache: pathlib.Path) -> Dataset:
    """Reads a prepared set, and prepares it first (which needs TensorFlow) if it is not."""
    builder = _prepared(name, data_dir)
    info = builder.info
    image_key, label_key = info.supervised_keys or ("image", "label")
    if {image_key, label_key} - set(info.features.keys()) or not hasattr(
        info.features[label_key], "num_classes"
    ):
        raise InputError(f"tfds:{name} has no image and class label: it has {list(info.features)}.")
    # Some sets, such as ImageNet, publish no test labels.
    held_out = [split for split in ("test", "validation") if split in info.splits]
    if "train" not in info.splits or not held_out:
        raise InputError(f"tfds:{name} needs a train and a test split: it has {list(info.splits)}.")

    def read(split: str) -> Iterator[decoded.Example]:
        for row, example in enumerate(_examples(builder, split)):
            pixels = np.asarray(example[image_key])
            if pixels.dtype != np.uint8:
                raise InputError(f"tfds:{name} has {pixels.dtype} images, and uint8 is needed.")
            image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
            yield f"{split}[{row}]", resize.apply(image), int(example[label_key])

    def load_split(split: str) -> Split:
        prepared_at = pathlib.Path(builder.data_dir, "dataset_info.json").stat().st_mtime_ns
        identity = (builder.data_dir, prepared_at, split, resize.cache_key)
        return decoded.cached(cache, identity, info.splits[split].num_examples, lambda: read(split))

    for split in held_out:
        if (test := load_split(split)).labels.min() >= 0:
            suited = {"augment": False} if re.match(_WRITING, info.name) else {}
            label = info.features[label_key]
            return Dataset(
                load_split("train"), test, label.num_classes, suited=suited, class_names=label.names
            )
    raise InputError(f"tfds:{name} has no labelled test or validation split.")


def _prepared(name: str, data_dir: str | None) -> Any:
    tfds = import_extra("tensorflow_datasets", _INSTALL)
    # Otherwise TFDS asks Google Cloud about every data set, even a local one.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        builder = tfds.builder(name, data_dir=data_dir)
    except (tfds.core.registered.DatasetNotFoundError, ValueError) as error:
        raise InputError(f"tensorflow-datasets has no data set {name!r}.") from error
    if not builder.is_prepared():
        import_extra("tensorflow", _INSTALL_TENSORFLOW)
        try:
            builder.download_and_prepare(file_format="array_record")
        except (OSError, AssertionError, tfds.download.DownloadError) as error:
            raise InputError(f"Could not prepare tfds:{name}: {error}") from error
    return builder


def _examples(builder: Any, split: str) -> Iterable[Any]:
    if builder.info.file_format.value != "tfrecord":
        return builder.as_data_source(split)
    tensorflow = import_extra("tensorflow", _INSTALL_TENSORFLOW)
    # The accelerators are JAX's.
    tensorflow.config.set_visible_devices([], "GPU")
    return builder.as_dataset(split, shuffle_files=False).as_numpy_iterator()
