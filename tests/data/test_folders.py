import sys

import numpy as np
import pytest
from PIL import Image

from fgsm_jax import InputError
from fgsm_jax.data import sources
from fgsm_jax.data.decoded import Resize

RED = (200, 10, 10)


@pytest.fixture
def root(tmp_path):
    for split in ("train", "test"):
        for shade, name in enumerate(("cat", "dog")):
            (tmp_path / "set" / split / name).mkdir(parents=True)
            for number in range(3):
                path = tmp_path / "set" / split / name / f"{number}.png"
                Image.new("RGB", (8, 6), (shade, number, 0)).save(path)
    return tmp_path / "set"


def load(root, image_size=None):
    return sources.load(str(root), str(root.parent / "cache"), Resize(image_size))


def test_classes_take_turns_in_a_fixed_order(root):
    train = load(root).train
    assert train.labels.tolist() == [0, 1, 0, 1, 0, 1]
    assert train.images[:, 0, 0, :2].tolist() == [[0, 0], [1, 0], [0, 1], [1, 1], [0, 2], [1, 2]]
    assert isinstance(train.images, np.memmap)


def test_files_as_people_have_them(root):
    cats, red = root / "train/cat", Image.new("RGB", (8, 6), RED)
    red.save(cats / "a.JPG", quality=100)
    red.convert("RGBA").save(cats / "b.png")
    red.quantize().save(cats / "c.png")
    sideways = Image.Exif()
    sideways[274] = 6
    red.rotate(90, expand=True).save(cats / "d.jpeg", exif=sideways, quality=100)
    Image.fromarray(np.full((6, 8), 100 * 257, np.uint16)).save(cats / "e.png")
    for litter in (
        cats / ".DS_Store",
        cats / "._a.JPG",
        cats / "Thumbs.db",
        root / "train/notes.txt",
    ):
        litter.write_bytes(b"\0")
    (root / "train/.ipynb_checkpoints").mkdir()
    train = load(root).train
    pixels = train.images[train.labels == 0][3:, 0, 0].astype(int)
    np.testing.assert_allclose(pixels, [RED, RED, RED, RED, (100, 100, 100)], atol=2)


def test_grey_images_keep_one_channel_and_edits_reach_the_cache(root):
    assert load(root).train.images.shape == (6, 6, 8, 3)
    for path in root.rglob("*.png"):
        Image.new("L", (8, 6), 77).save(path)
    np.testing.assert_array_equal(load(root).train.images, np.full((6, 6, 8, 1), 77))


def test_unequal_sizes_name_the_field_that_cures_them(root):
    Image.new("RGB", (20, 30), RED).save(root / "train/dog/big.png")
    with pytest.raises(InputError, match=r"big\.png is 20x30.*data\.image_size"):
        load(root)
    assert load(root, image_size=10).train.images.shape == (7, 10, 10, 3)


@pytest.mark.parametrize("kept", [0, 45])
def test_a_damaged_image_is_named(root, kept):
    path = root / "test/dog/1.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"test/dog/1\.png"):
        load(root)


def test_a_test_class_that_training_lacks_is_refused(root):
    (root / "test/dog").rename(root / "test/dogs")
    with pytest.raises(InputError, match="dogs"):
        load(root)


def test_a_locally_prepared_tfds_set_loads(tmp_path):
    tfds = pytest.importorskip("tensorflow_datasets")
    from array_record.python.array_record_module import ArrayRecordWriter

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    images = np.random.default_rng(0).integers(0, 256, (10, 6, 6, 3), np.uint8)
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(6, 6, 3)),
            "label": tfds.features.ClassLabel(num_classes=3),
        }
    )
    folder = tmp_path / "shapes/1.0.0"
    folder.mkdir(parents=True)
    splits = {"train": range(7), "test": range(7, 10)}
    for split, rows in splits.items():
        writer = ArrayRecordWriter(str(folder / f"shapes-{split}.array_record-00000-of-00001"), "")
        for row in rows:
            Image.fromarray(images[row]).save(png := tmp_path / "image.png")
            writer.write(features.serialize_example({"image": png, "label": row % 3}))
        writer.close()
    infos = [tfds.core.SplitInfo(name, [len(rows)], 0) for name, rows in splits.items()]
    tfds.folder_dataset.write_metadata(
        data_dir=str(folder), features=features, split_infos=infos, check_data=False
    )
    loaded = sources.load("tfds:shapes", str(tmp_path))
    np.testing.assert_array_equal(loaded.train.images, images[:7])
    assert (loaded.test.labels.tolist(), loaded.num_classes) == ([1, 2, 0], 3)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match=r"\[tfds\]"):
        sources.load("tfds:mnist")
