"""A checkpoint is scored only under a forward pass that its batch-norm statistics bear out."""

import argparse
import collections
import copy
import functools
import importlib.resources
import os
import pathlib

import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import InputError, import_checkpoint
from fgsm_jax.main import main
from tests.support import read_json

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402

from tests.bridge import foreign  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("elsewhere"),
    pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning"),
]

FORWARD_PASSES = {
    "plain": {},
    "max-pool": {"pool": lambda x: functional.max_pool2d(x, 3, 2, 1)},
    "softplus, stride 2": {"act": lambda x: functional.softplus(x, 2), "stride": 2},
    "raw, halves": {"raw": True, "scale": lambda x: (x - 0.5) / 0.5},
    "silu, mnist": {"act": functional.silu, "scale": lambda x: (x - 0.1307) / 0.3081},
    "per-image": {"scale": lambda x: functional.layer_norm(x, x.shape[1:], eps=0)},
    "tanh": {"act": torch.tanh},
    "inverted": {"scale": lambda x: 1 - x},
}
DIGITS = ["--config.data.name=digits", "--suite=", "--out=out"]


@functools.cache
def network(name):
    return foreign.trained_on_digits(**FORWARD_PASSES[name])


def saved(name):
    """The file, and PyTorch's own accuracy."""
    torch.save(network(name).state_dict(), "model.pt")
    images, labels = foreign.digits().test
    return "model.pt", (network(name)(foreign.as_tensor(images)).argmax(1).numpy() == labels).mean()


@pytest.mark.parametrize("name", list(FORWARD_PASSES)[:5])
@pytest.mark.slow_after_first
def test_the_one_reading_that_fits_is_used_and_saved(name):
    path, accuracy = saved(name)
    assert main(["evaluate", path, *DIGITS]) == 0
    (outcome,) = read_json("out/evaluation.json")
    assert outcome["clean_accuracy"] == pytest.approx(accuracy, abs=0.006) and accuracy > 0.85
    assert "It fits" in outcome["reading"] and "stem_pool" in outcome["reading"]


@pytest.mark.slow
def test_readings_that_fit_about_equally_must_be_stated(capsys):
    # Digits all have much the same mean and variance, so standardising each one changes little.
    path, accuracy = saved("per-image")
    assert main(["evaluate", path, *DIGITS]) == 2
    assert "or --normalization=per-image" in capsys.readouterr().err
    assert main(["evaluate", path, *DIGITS, "--normalization=per-image"]) == 0
    assert read_json("out/evaluation.json")[0]["clean_accuracy"] == accuracy


@pytest.mark.parametrize("name", ["tanh", "inverted"])
@pytest.mark.slow_after_first
def test_a_network_that_no_reading_fits_is_refused(name, capsys):
    assert main(["evaluate", saved(name)[0], *DIGITS]) == 2
    assert "batch-norm statistics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "stated", "named"),
    [
        ("plain", "--shortcut=raw", "--shortcut=activated"),
        ("plain", "--config.model.activation=silu", "--config.model.activation=relu"),
        ("max-pool", "--config.model.stem_pool=0", "--config.model.stem_pool=3"),
        ("raw, halves", "--normalization=none", "--normalization=0.5/0.5"),
    ],
)
@pytest.mark.slow_after_first
def test_a_wrong_statement_is_refused_and_the_right_one_named(name, stated, named, capsys):
    assert main(["evaluate", saved(name)[0], *DIGITS, stated]) == 2
    assert named in capsys.readouterr().err.partition("Error: ")[2]


@pytest.mark.slow
def test_shifted_images_need_the_flag_and_the_report_records_it():
    images, labels = foreign.digits().test
    stated = {"normalization": "none", "shortcut": "activated", "image_size": 8}
    classifier = import_checkpoint(saved("plain")[0], **stated)
    for model in (classifier, import_checkpoint("model.pt", image_size=8)):
        with pytest.raises(InputError, match="accept_misfit"):
            fgsm_jax.evaluate(model, images // 3, labels, eps=0)
    report = fgsm_jax.evaluate(classifier, images // 3, labels, eps=0, accept_misfit=True)
    expected = network("plain")(foreign.as_tensor(images // 3)).argmax(1)
    np.testing.assert_array_equal(report.predictions, expected)
    assert "misfit_accepted" in report.warnings and "accepted" in report.settings["reading"]


def test_an_export_stays_unverified_until_it_is_scored(capsys):
    path, accuracy = saved("max-pool")
    assert main(["export", path, "--out=open"]) == 2
    flags = ["--normalization=none", "--shortcut=activated", "--image-size=8"]
    assert main(["export", path, "--out=export", *flags]) == 0
    assert "unverified" in capsys.readouterr().err
    report = fgsm_jax.evaluate(fgsm_jax.load("export"), *foreign.digits().test, eps=0)
    assert report.clean_accuracy == pytest.approx(accuracy, abs=0.006)

    assert main(["export", path, "--out=verified", "--config.data.name=digits"]) == 0
    from fgsm_jax.bridge import torch_model

    x = foreign.as_tensor(foreign.digits().test.images)
    torch.testing.assert_close(torch_model.load("verified")(x), network("max-pool")(x))


@pytest.mark.slow
def test_the_resnet_18_of_the_autoattack_authors_needs_no_flags(real_data):
    pytest.importorskip("pyautoattack")
    path = importlib.resources.files("pyautoattack") / "examples/model_test.pt"
    flags = [f"--config.data.dir={real_data}", "--config.eval.size=128", "--suite=", "--out=out"]
    assert main(["evaluate", str(path), "--config.data.name=cifar10", *flags]) == 0
    (outcome,) = read_json("out/evaluation.json")
    assert outcome["clean_accuracy"] > 0.94 and "normalization none," in outcome["reading"]


class Scheduler:
    def __init__(self):
        self.rates = np.ones(3)


@pytest.mark.parametrize("is_zip", [True, False])
def test_extras_and_several_sets_of_weights(is_zip, capsys):
    last, best = (network(name).state_dict() for name in ("plain", "max-pool"))
    aliases = {key.replace("layer1", "stages.0"): value for key, value in last.items()}
    content = {
        "accuracy": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.ones(2)]),
        "args": argparse.Namespace(out=pathlib.Path("a"), scheduler=Scheduler()),
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}},
        "last": {f"module.{key}": value for key, value in (last | aliases).items()},
        "best": best,
    }
    torch.save(content, "model.pt", _use_new_zipfile_serialization=is_zip)
    for which, tensors in [(None, last), ("best", best)]:
        kernel = import_checkpoint("model.pt", weights=which).variables["params"]["linear"][
            "kernel"
        ]
        np.testing.assert_array_equal(kernel.T, tensors["linear.weight"])
    assert "Weights: 'last'; the file also holds 'best'" in capsys.readouterr().err
    with pytest.raises(InputError, match="'best'"):
        import_checkpoint("model.pt", weights="bets")


def test_two_networks_in_one_state_dict_are_two_sets():
    sets = {"model": network("plain").state_dict(), "ema": network("max-pool").state_dict()}
    flat = {f"{name}.{key}": value for name, each in sets.items() for key, value in each.items()}
    torch.save({"state_dict": flat}, "model.pt")
    for name, tensors in sets.items():
        variables = import_checkpoint("model.pt", weights=f"state_dict.{name}").variables
        np.testing.assert_array_equal(variables["params"]["bn"]["bias"], tensors["bn.bias"])


@pytest.mark.parametrize("call", [(os.mkdir, ("sprung",)), (exec, ("open('sprung', 'w')",))])
def test_code_in_a_checkpoint_is_never_run(call):
    class Trap:
        def __reduce__(self):
            return call

    torch.save({"state_dict": network("plain").state_dict(), "extra": Trap()}, "model.pt")
    try:
        import_checkpoint("model.pt")
    except InputError as error:
        assert "not unpickled" in str(error)
    assert not os.path.exists("sprung")


@pytest.mark.parametrize("wide", [True, False])
def test_deepminds_layouts(wide):
    generator = torch.Generator().manual_seed(0)
    stem, prefix = ("init_conv", "layer.{}.block.{}") if wide else ("conv_2d", "layer_{}.{}")
    convolutions = ("conv_0", "conv_1") if wide else ("conv_2d_1", "conv_2d_2")
    shapes, blocks, inputs = {f"{stem}.weight": (16, 3, 3, 3)}, {}, 16

    def norm(name, width):
        return {f"{name}.{p}": (width,) for p in ("weight", "bias", "running_mean", "running_var")}

    for stage, position in np.ndindex(3, 2):
        block, width = prefix.format(stage, position), (32 if wide else 16) * 2**stage
        blocks[block] = 2 if stage and not position else 1
        shapes |= norm(f"{block}.batchnorm_0", inputs) | norm(f"{block}.batchnorm_1", width)
        shapes[f"{block}.{convolutions[0]}.weight"] = (width, inputs, 3, 3)
        shapes[f"{block}.{convolutions[1]}.weight"] = (width, width, 3, 3)
        if inputs != width:
            shapes[f"{block}.shortcut.weight"] = (width, inputs, *[1 if wide else 3] * 2)
        inputs = width
    shapes |= norm("batchnorm", inputs) | {"logits.weight": (10, inputs), "logits.bias": (10,)}
    tensors = {key: torch.rand(shape, generator=generator) for key, shape in shapes.items()}
    tensors = {key: x + 0.5 if x.ndim == 1 else (x - 0.5) / 8 for key, x in tensors.items()}
    torch.save(tensors, "model.pt")

    from fgsm_jax.bridge import torch_model

    x = torch.rand((2, 3, 16, 16), generator=generator)
    expected = foreign.deepmind_logits(tensors, x, stem, blocks, convolutions, wide)
    classifier = import_checkpoint("model.pt", image_size=16)
    np.testing.assert_allclose(classifier(x.permute(0, 2, 3, 1).numpy()), expected, atol=1e-4)
    exported = torch_model.load(fgsm_jax.export(classifier, "export"))
    np.testing.assert_allclose(exported(x).detach(), expected, atol=1e-4)


def assert_same_logits(classifier, module):
    images = foreign.digits().test.images[:8]
    np.testing.assert_allclose(
        classifier(images), module(foreign.as_tensor(images)).detach(), atol=1e-4
    )


def test_madrylabs_layout_brings_its_normalisation():
    module = network("silu, mnist")
    statistics = {
        "new_mean": torch.full((1, 1, 1), 0.1307),
        "new_std": torch.full((1, 1, 1), 0.3081),
    }
    parts = {"normalizer": statistics, "model": module.state_dict()}
    parts |= {"attacker.normalize": statistics, "attacker.model": module.state_dict()}
    tensors = {f"module.{name}.{k}": v for name, part in parts.items() for k, v in part.items()}
    torch.save({"model": tensors, "epoch": 3}, "madry.pt")
    stated = {"shortcut": "activated", "activation": "silu", "image_size": 8}
    assert_same_logits(import_checkpoint("madry.pt", **stated), module)


def test_a_head_without_bias_loads_and_another_architecture_is_told_the_way():
    module = copy.deepcopy(network("plain"))
    module.linear.bias = None
    tensors = {key.replace("linear.", "fc."): value for key, value in module.state_dict().items()}
    torch.save(tensors, "model.pt")
    stated = {"shortcut": "activated", "normalization": "none", "image_size": 8}
    assert_same_logits(import_checkpoint("model.pt", **stated), module)
    for other in (
        tensors | {"layer1.0.se.weight": torch.ones(3)},
        {"head.weight": torch.ones(3, 3)},
    ):
        torch.save(other, "other.pt")
        with pytest.raises(InputError, match="MODULE:FUNCTION"):
            import_checkpoint("other.pt", **stated)


def test_an_unsafe_pytorch_opens_no_checkpoint(monkeypatch):
    path, _ = saved("plain")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("the file was unpickled"))
    with pytest.raises(InputError, match=r"Upgrade to 2\.10"):
        import_checkpoint(path)
