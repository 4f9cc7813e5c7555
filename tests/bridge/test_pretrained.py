"""ImageNet ResNets in timm's layout: their logits, and fine-tuning them on a folder."""

import json

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import fgsm_jax
from fgsm_jax import InputError
from fgsm_jax.data.dataset import Split
from fgsm_jax.models import network, transfer
from fgsm_jax.models.architecture import Architecture
from tests.support import tiny

torch = pytest.importorskip("torch")
from safetensors.torch import load_file, save_file  # noqa: E402
from torch.nn import functional  # noqa: E402

from fgsm_jax.bridge import official, torch_model  # noqa: E402

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def timm_logits(tensors, x):
    """The forward pass of torchvision's and timm's plain ResNets, from their state dict."""

    def unit(conv, norm, x, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{part}"] for part in parts))

    x = (x - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    x = functional.max_pool2d(unit("conv1", "bn1", x, 2).relu(), 3, 2, 1)
    for block in sorted({key[:8] for key in tensors if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in tensors else (stride, 1)
        y = x
        for number, each in enumerate(strides, start=1):
            y = unit(
                f"{block}.conv{number}", f"{block}.bn{number}", y.relu() if number > 1 else y, each
            )
        if f"{block}.downsample.0.weight" in tensors:
            x = unit(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])


def assert_same_logits(classifier, tensors):
    x = torch.rand((2, 3, *classifier.network.image_shape[:2]), generator=torch.manual_seed(0))
    found = classifier(x.permute(0, 2, 3, 1).numpy())
    np.testing.assert_allclose(found, timm_logits(tensors, x), atol=1e-4)


@pytest.fixture
def hub(tmp_path, monkeypatch, request):
    """A narrow network in a folder that stands for its repository."""
    config = fgsm_jax.compose(f"imagenet_{request.param}").model
    fields = {**config.to_dict(), "width": 4, "blocks": (1, 2), "activation": "relu"}
    del fields["init_from"]
    model = network.Network(
        network.build(Architecture(num_classes=7, **fields)), (20, 20, 3), MEAN, STD
    )
    twin = torch_model.build(official.exports.describe(network.Classifier(model, {})))
    twin.train()(torch.rand(8, 3, 20, 20))
    names = {"shortcut_bn": "downsample.1", "shortcut": "downsample.0", "linear": "fc"}
    tensors = {}
    for key, value in twin.state_dict().items():
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        tensors["bn1" + key[2:] if key.startswith("bn.") else key] = value
    save_file(tensors, tmp_path / "model.safetensors")
    inputs = {"mean": MEAN, "std": STD, "input_size": [3, 20, 20]}
    described = {"architecture": request.param, "pretrained_cfg": inputs}
    (tmp_path / "config.json").write_text(json.dumps(described))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    return tensors


@pytest.mark.parametrize("hub", ["resnet18", "resnet50"], indirect=True)
def test_a_hub_network_gives_pytorchs_logits(hub):
    assert_same_logits(fgsm_jax.load("hf://owner/model"), hub)


@pytest.mark.parametrize("hub", ["resnet50"], indirect=True)
@pytest.mark.slow
def test_fine_tuning_on_a_folder_keeps_the_body_and_exports(hub, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 30, 24, 3), np.uint8)
    for number, image in enumerate(pixels):
        folder = tmp_path / "set" / ("train" if number < 32 else "val") / ("cat", "dog")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    changes = {"data.name": tmp_path / "set", "data.dir": tmp_path, "data.image_size": 16}
    changes |= {"model.init_from": "hf://owner/model", "data.train_size": None, "monitor.size": 0}
    changes |= {"model.width": 4, "model.blocks": (1, 2)}
    run = fgsm_jax.train(tiny(changes | {"train.learning_rate": 0}, ()), tmp_path / "run")
    exported = torch_model.load(fgsm_jax.export(tmp_path / "run", tmp_path / "export"))
    assert torch.equal(exported.layer2[1].conv3.weight, hub["layer2.1.conv3.weight"])
    assert exported.linear.out_features == 2 and list(run.classifier.network.std) == STD
    x = torch.rand(2, 3, 16, 16)
    np.testing.assert_allclose(
        exported(x).detach(), run.classifier(x.permute(0, 2, 3, 1).numpy()), atol=1e-4
    )


@pytest.mark.parametrize("hub", ["resnet18"], indirect=True)
def test_grey_images_and_other_architectures(hub, tmp_path):
    colour = fgsm_jax.load("hf://owner/model")
    alike = network.Network(colour.network.module, (20, 20, 3), (0.45,) * 3, tuple(STD))
    colour = network.Classifier(alike, colour.variables)
    grey = np.random.default_rng(0).uniform(size=(2, 20, 20, 1)).astype(np.float32)
    found = transfer.adapted(colour, (20, 20, 1), 7, seed=0)(grey)
    np.testing.assert_allclose(found, colour(grey.repeat(3, axis=3)), atol=1e-5)
    (tmp_path / "config.json").write_text('{"architecture": "resnet50d"}')
    with pytest.raises(InputError, match="resnet50d"):
        fgsm_jax.load("hf://owner/model")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_the_real_timm_models_give_pytorchs_logits(name):
    try:
        path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip("needs the Hugging Face Hub")
    assert_same_logits(fgsm_jax.load(f"hf://{name}"), load_file(path))


def edit_config(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("hub", ["resnet18"], indirect=True)
@pytest.mark.parametrize("section", [None, "model_args", "pretrained_cfg"])
def test_a_field_that_changes_the_network_is_refused(hub, section, tmp_path):
    original = (path := tmp_path / "config.json").read_text()
    fields = {"global_pool": "max", "act_layer": "silu", "output_stride": 8, "stem_type": "deep"}
    for name, value in (fields | {"crop_mode": "squash", "interpolation": "random"}).items():
        path.write_text(original)
        edit_config(path, {section: {name: value}} if section else {name: value})
        with pytest.raises(InputError, match=f"has {name}="):
            fgsm_jax.load("hf://owner/model")


@pytest.mark.parametrize("hub", ["resnet18"], indirect=True)
def test_a_repositorys_labels_and_preprocessing_are_used(hub, tmp_path):
    names = list("gfedcba")
    flat = {"architecture": "resnet18", "input_size": [3, 20, 20], "label_names": names}
    flat |= {"crop_pct": 0.5, "interpolation": "nearest", "global_pool": "avg"}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    # The short side is already 20 / 0.5, so the preprocessing is a plain central crop.
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    crop = pixels[None, 10:30, 20:40]
    label = int(timm_logits(hub, torch.tensor(crop).permute(0, 3, 1, 2) / 255).argmax())
    (directory := tmp_path / "set" / names[label]).mkdir(parents=True)
    Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(directory / "0.png")
    fields = {"data.name": directory.parent, "data.dir": tmp_path, "eval.suites": ()}
    for model in ("hf://owner/model", fgsm_jax.export("hf://owner/model", tmp_path / "export")):
        results = fgsm_jax.evaluate_run(model, fields, out=tmp_path / "out")
        assert results["clean_accuracy"] == 1
        assert results["images_digest"] == Split(crop, np.int32([label])).digest()


@pytest.mark.parametrize("hub", ["resnet18"], indirect=True)
@pytest.mark.parametrize("form", ["bfloat16", "pickle"])
def test_other_forms_of_the_weights_load(hub, form, tmp_path):
    halves = {k: v.bfloat16() if v.is_floating_point() else v for k, v in hub.items()}
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="has neither"):
        fgsm_jax.load("hf://owner/model")
    if form == "pickle":
        torch.save(halves, tmp_path / "pytorch_model.bin")
    else:
        save_file(halves, tmp_path / "model.safetensors")
    assert_same_logits(fgsm_jax.load("hf://owner/model"), {k: v.float() for k, v in halves.items()})


def test_the_hubs_advice_is_passed_on(monkeypatch):
    def refuse_download(*_, **__):
        raise OSError("401 Client Error.\n\nIf the repo is gated, make sure you are authenticated.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse_download)
    with pytest.raises(InputError, match="make sure you are authenticated"):
        fgsm_jax.load("hf://owner/model")
