import jax
import numpy as np
import pytest

from fgsm_jax import InputError
from fgsm_jax.data import augment, dataset, sources
from tests.support import random_data

X, Y, X_TEST, Y_TEST = random_data(20, (8, 8, 3), classes=10)


def load(x=X, y=Y, y_test=Y_TEST):
    return dataset.from_arrays((x, y, X_TEST, y_test))


@pytest.mark.parametrize(
    "form",
    [
        {"x": X / 255},
        {"x": (X / 255).astype(np.float32)},
        {"x": X.transpose(0, 3, 1, 2)},
        {"y": np.eye(10)[Y]},
        {"y": Y[:, None]},
        {"y": Y.astype(float)},
    ],
)
def test_other_forms_load_as_the_clean_one(form):
    loaded = load(**form)
    np.testing.assert_array_equal(loaded.train.images, X, strict=True)
    np.testing.assert_array_equal(loaded.train.labels, Y)
    assert loaded.train.digest() == load().train.digest()


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"x": np.linspace(-2, 2.1, X.size).reshape(X.shape)}, "-2 to 2.1.*normalised"),
        ({"x": X.astype(float)}, "0 to 255.*divided by 255"),
        ({"x": np.full(X.shape, np.nan)}, "NaN"),
        ({"x": X[:, :3]}, "channels first or last"),
        ({"x": X[:, :6]}, "one shape"),
        ({"y": 0.9 * np.eye(10)[Y] + 0.01}, "soft labels"),
        ({"y": Y[:5]}, "20 images"),
        ({"y": Y - 1}, "from 0"),
        ({"y": 0 * Y, "y_test": 0 * Y}, "1 classes"),
        ({"y_test": Y + 1}, "range is 0-9"),
    ],
)
def test_faulty_forms_are_refused(form, message):
    with pytest.raises(InputError, match=message):
        load(**form)


def test_normalization_is_that_of_the_training_images():
    mean, std = dataset.measure_normalization(X)
    np.testing.assert_allclose(mean, (X / 255).mean((0, 1, 2)), atol=1e-6)
    np.testing.assert_allclose(std, (X / 255).std((0, 1, 2)), atol=1e-6)


def test_a_subset_is_apart_from_validation_and_says_what_it_lacks(capsys):
    cut = dataset.subset(load(), train_size=3, validation_size=5)
    np.testing.assert_array_equal(cut.train.images, X[:3])
    np.testing.assert_array_equal(cut.validation.images, X[15:])
    assert "only 3 of the 10 classes" in capsys.readouterr().err
    with pytest.raises(InputError, match="20 training images"):
        dataset.subset(load(), train_size=16, validation_size=5)


def test_a_large_npz_is_mapped_from_disk(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x_train=X, y_train=Y, x_test=X_TEST, y_test=Y_TEST)
    monkeypatch.setattr(sources, "_LARGEST_NPZ_IN_MEMORY", 1000)
    images = sources.load(str(tmp_path / "a.npz"), str(tmp_path)).train.images
    assert isinstance(images, np.memmap)
    np.testing.assert_array_equal(images, X)


def test_an_npz_is_never_unpickled_and_names_what_it_lacks(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.array([{}]), y_train=Y, x_test=X, y_test=Y)
    with pytest.raises(InputError, match="numeric arrays"):
        sources.load(str(tmp_path / "a.npz"))
    np.savez(tmp_path / "b.npz", pixels=X, y_train=Y, x_test=X, y_test=Y)
    with pytest.raises(InputError, match=r"lack x_train.*pixels"):
        sources.load(str(tmp_path / "b.npz"))


def test_augmentation_gives_every_reflected_crop_and_flip_and_nothing_else():
    image = np.arange(32 * 32).reshape(32, 32, 1)
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0)), "reflect")
    crops = [padded[i : i + 32, j : j + 32] for i in range(9) for j in range(9)]
    expected = {crop[:, ::step].astype(np.int32).tobytes() for crop in crops for step in (1, -1)}
    move = augment.draw(jax.random.split(jax.random.key(0), 3000), 32, 32).apply
    moved = np.asarray(move(np.broadcast_to(image, (3000, 32, 32, 1))))
    assert {crop.tobytes() for crop in moved} == expected
