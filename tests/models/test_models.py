import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import devices
from fgsm_jax.models import convolution, layers
from tests import support


def network(*presets):
    config = fgsm_jax.compose(*presets)
    data = fgsm_jax.load_data(config, support.random_data(128, (32, 32, 3), classes=10))
    return fgsm_jax.make_trainer(config, data).network


@pytest.mark.parametrize(
    ("presets", "count"),
    [
        ([], 11_172_170),
        (["wrn"], 46_160_474),
        (["wrn", "str2", "smooth"], 46_160_474),
        (["cvt"], 3_716_619),
        (["resnet18"], 11_173_962),
    ],
)
def test_parameter_counts(presets, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(network(*presets).shapes["params"])) == count


def test_a_strided_stem_takes_the_place_of_the_first_halving():
    strides = [[stride for _, stride in stage] for stage in network("str2").architecture.stages()]
    assert strides == [[1, 1], [1, 1], [2, 1], [2, 1]]


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_strided_convolution_pads_as_pytorch_does(on_cpu, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: on_cpu)
    result = convolution.convolve(jnp.ones((1, 4, 4, 1)), jnp.ones((3, 3, 1, 1)), 2, 1)
    assert result[0, :, :, 0].tolist() == [[4, 6], [6, 9]]


@pytest.mark.parametrize(
    ("height", "width", "channels", "size", "stride"),
    [
        (8, 8, 32, 3, 1),
        (11, 7, 40, 3, 1),
        (9, 6, 3, 3, 3),
        (7, 8, 8, 1, 2),
        (7, 9, 16, 3, 1),
        (9, 5, 3, 3, 1),
        (7, 10, 8, 3, 2),
        (11, 9, 8, 7, 2),
        (10, 11, 8, 5, 3),
    ],
)
@pytest.mark.parametrize("inferring", [False, True])
def test_the_cpu_convolution_and_its_gradients_equal_xlas(
    height, width, channels, size, stride, inferring
):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, height, width, channels)).astype(np.float32)
    kernel = rng.normal(size=(size, size, channels, 5)).astype(np.float32)
    padding, layout = [(size // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")

    def passes(convolve):
        gradients = jax.grad(lambda x, w: jnp.square(convolve(x, w)).sum(), (0, 1))
        penalty = jax.grad(lambda x, w: jnp.square(gradients(x, w)[0]).sum(), (0, 1))

        def every_pass(x, w):
            forward_mode = jax.jvp(convolve, (x, w), (jnp.sin(x), jnp.cos(w)))
            return *forward_mode, *gradients(x, w), *penalty(x, w)

        return jax.jit(every_pass)(images, kernel)

    with convolution.inferring(inferring):
        ours = passes(lambda x, w: convolution.convolve(x, w, stride, size // 2))
    theirs = passes(
        lambda x, w: jax.lax.conv_general_dilated(
            x, w, (stride,) * 2, padding, dimension_numbers=layout
        )
    )
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_prepared_weights_give_the_same_function():
    config = support.tiny({"model.width": 32})
    network = fgsm_jax.make_trainer(config, fgsm_jax.load_data(config)).network
    classifier = fgsm_jax.Classifier(network, jax.jit(network.init)(jax.random.key(0)))
    prepared, images = classifier.prepared(), np.random.default_rng(0).uniform(size=(2, 8, 8, 1))
    assert not devices.on_cpu() or jax.tree.leaves(prepared.variables["prepared"])
    np.testing.assert_allclose(prepared(images), classifier(images), atol=1e-6)


def test_activations_at_known_points():
    assert layers.activation("gelu")(1.0) == pytest.approx(0.841345, abs=1e-6)
    softplus, points = layers.activation("softplus", 2), jnp.array([0.0, 100, -100])
    np.testing.assert_allclose(softplus(points), [0.346574, 100, 0], atol=1e-6)
    np.testing.assert_allclose(jax.vmap(jax.grad(softplus))(points), [0.5, 1, 0], atol=1e-6)
    assert float(jax.grad(jax.grad(softplus))(points[0])) == pytest.approx(0.5)


def test_a_classifier_treats_each_image_alone(trained):
    images = fgsm_jax.load_data(trained.config).test.images[:8]
    classifier, before = trained.classifier, trained.classifier.digest()
    np.testing.assert_allclose(classifier(images[:1]), classifier(images)[:1], atol=1e-5)
    np.testing.assert_allclose(classifier(images / 255), classifier(images), atol=1e-5)
    assert classifier.digest() == before


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("gpu", "9.0", "bfloat16"),
        ("gpu", "12.0", "bfloat16"),
        ("gpu", "7.5", "float32"),
        ("tpu", "", "bfloat16"),
    ],
)
def test_precision_suits_the_device(platform, capability, expected):
    device = type("Device", (), {"platform": platform, "compute_capability": capability})
    assert devices.training_precision(device) == expected
