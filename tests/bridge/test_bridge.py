import json
import re
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import InputError, import_checkpoint
from fgsm_jax.models import network, transfer
from fgsm_jax.models.architecture import Architecture
from tests import support

torch = pytest.importorskip("torch")
from fgsm_jax.bridge import official, torch_model  # noqa: E402

IMAGES = np.random.default_rng(0).uniform(size=(4, 12, 12, 3)).astype(np.float32)
NCHW = torch.tensor(IMAGES).permute(0, 3, 1, 2)
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)


def classifier(**fields):
    architecture = Architecture(**{"width": 8, "blocks": (2, 1), **fields})
    model = network.Network(network.build(architecture), (12, 12, 3), MEAN, STD)
    rng = np.random.default_rng(0)

    def draw(leaf):
        values = (
            rng.uniform(0.5, 1, leaf.shape) if leaf.ndim == 1 else rng.normal(0, 0.15, leaf.shape)
        )
        return values.astype(np.float32)

    return network.Classifier(model, jax.tree.map(draw, model.shapes))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"name": "wide_resnet", "first_stride": 2, "activation": "softplus", "softplus_alpha": 3},
        {"first_stride": 3, "activation": "gelu", "shortcut": "raw", "last_norm": False},
        {"name": "resnet", "activation": "elu", "stem_pool": 3, "standardize": True},
        {"first_stride": 2, "unstrided_stage": None, "padding": "same", "stem_pool": 2},
        {"first_stride": 2, "head": "flat"},
        {"name": "cvt", "first_stride": 4, "blocks": (2,), "activation": "silu"},
    ],
)
def test_an_export_gives_the_same_logits_and_comes_back_the_same(fields, tmp_path):
    ours = classifier(**fields)
    fgsm_jax.export(ours, tmp_path)
    np.testing.assert_allclose(torch_model.load(tmp_path)(NCHW).detach(), ours(IMAGES), atol=1e-4)
    for back in (fgsm_jax.load(tmp_path), import_checkpoint(tmp_path / "model.safetensors")):
        assert back.network == ours.network
        chex.assert_trees_all_equal(back.variables, ours.variables)


@pytest.mark.slow
def test_an_export_loads_without_jax(trained, tmp_path):
    fgsm_jax.export(trained.workdir, tmp_path)
    script = """
import sys
sys.modules["jax"] = sys.modules["fgsm_jax"] = None
import torch
from model import load
print(load()(torch.full((1, 1, 8, 8), 0.5)).tolist())
"""
    logits = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    np.testing.assert_allclose(logits, trained.classifier(np.full((1, 8, 8, 1), 0.5)), atol=1e-4)


def test_an_export_replaces_nothing_and_a_newer_one_is_refused(tmp_path):
    fgsm_jax.export(classifier(), tmp_path)
    with pytest.raises(InputError, match="already holds"):
        fgsm_jax.export(classifier(activation="elu"), tmp_path)
    (tmp_path / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        fgsm_jax.load(tmp_path)


def script_layout(ours):
    """The state dict under the names that the common training scripts use."""
    renamings = {
        "preact_resnet": {r"shortcut\.": "shortcut.0."},
        "resnet": {r"shortcut\.": "shortcut.0.", "shortcut_bn": "shortcut.1", r"^bn\.": "bn1."},
        "wide_resnet": {
            r"layer(\d)": r"block\1.layer",
            "shortcut": "convShortcut",
            r"^bn\.": "bn1.",
            "linear": "fc",
        },
    }[ours.network.architecture.name]
    tensors = official.twin(ours).state_dict()
    for pattern, replacement in renamings.items():
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


@pytest.mark.parametrize(
    "fields",
    [{"shortcut": "raw"}, {"last_norm": False}, {"name": "resnet"}, {"name": "wide_resnet"}],
)
def test_checkpoints_of_other_scripts(fields, tmp_path):
    ours, path = classifier(**fields), tmp_path / "model.pt"
    tensors = script_layout(ours)
    tensors |= {f"sub_{key}": value for key, value in tensors.items() if key.startswith("block1")}
    parallel = {f"module.{key}": value for key, value in tensors.items()}
    inside = {"mu": torch.tensor(MEAN).view(3, 1, 1), "sigma": torch.tensor(STD).view(3, 1, 1)}
    options = {"shortcut": ours.network.architecture.shortcut, "image_size": 12}
    for content, stated in [
        (tensors, (MEAN, STD)),
        ({"state_dict": parallel, "epoch": 3}, (MEAN, STD)),
        (tensors | inside, None),
    ]:
        torch.save(content, path)
        imported = import_checkpoint(path, normalization=stated, **options)
        chex.assert_trees_all_equal(imported.variables, ours.variables)
        assert imported.network.std == pytest.approx(STD)
    np.testing.assert_allclose(imported(IMAGES), official.twin(ours)(NCHW).detach(), atol=1e-4)


def test_faulty_or_ambiguous_checkpoints_are_refused(tmp_path):
    tensors, path = script_layout(classifier()), tmp_path / "model.pt"
    stated = {"normalization": "none", "shortcut": "raw"}
    without = {key: value for key, value in tensors.items() if key != "layer2.0.bn1.bias"}
    for content, options, message in [
        (tensors, {"shortcut": "raw"}, "State the normalization"),
        (tensors, {"normalization": "none"}, "State shortcut"),
        (without, stated, r"Missing: layer2\.0\.bn1\.bias"),
        (tensors | {"module.extra": torch.ones(1)}, stated, r"Unexpected: module\.extra"),
        (tensors | {"bn.bias": torch.ones(3)}, stated, r"Misshapen: bn\.bias"),
        (official.twin(classifier()), stated, "holds no state dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            import_checkpoint(path, image_size=12, **options)(IMAGES)
    torch.save(tensors, path)
    assert import_checkpoint(path, **stated).network.std == (1, 1, 1)


def test_a_jax_function_differentiates_in_pytorch():
    ours, x = classifier(activation="silu"), NCHW[:3].clone().requires_grad_()
    gradients = [
        torch.autograd.grad(model(x).square().sum(), x)[0]
        for model in (official.through_jax(ours), official.twin(ours))
    ]
    np.testing.assert_allclose(*gradients, atol=1e-4)


def test_a_missing_official_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "autoattack", None)
    with pytest.raises(InputError, match=r"pip install git\+"):
        fgsm_jax.official_autoattack(classifier())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")
def test_the_native_and_official_suites_agree(trained):
    pytest.importorskip("benchmarks.peers").install_as_autoattack()
    model, images, labels, radii = support.linear_problem(12, classes=5)
    suite = fgsm_jax.official_autoattack(model)
    report = fgsm_jax.evaluate(model, images, labels, eps=0.01, suite=suite)
    np.testing.assert_array_equal(report.robust, radii > 0.01)
    with pytest.raises(InputError, match="another model"):
        fgsm_jax.evaluate(lambda x: model(x), images, labels, suite=suite)

    test = fgsm_jax.load_data(trained.config).test.part(slice(40))
    native, bridged = (
        fgsm_jax.evaluate(trained.classifier, *test, eps=0.05, suite=suite)
        for suite in ("autoattack", fgsm_jax.official_autoattack(trained.classifier))
    )
    assert 0 < native.robust_accuracy < native.clean_accuracy
    assert (native.robust != bridged.robust).sum() <= 1


def test_a_flat_head_is_replaced_for_images_of_another_size():
    given = classifier(head="flat")
    adapted = transfer.adapted(given, (16, 16, 3), 10, seed=0)
    old, new = (dict(each.variables["params"]) for each in (given, adapted))
    assert old.pop("linear")["kernel"].shape == (6 * 6 * 16, 10)
    assert new.pop("linear")["kernel"].shape == (8 * 8 * 16, 10)
    chex.assert_trees_all_equal(old, new)
    assert adapted(np.zeros((1, 16, 16, 3), np.float32)).shape == (1, 10)
