"""Augmentations, AWP and Muon, against PyTorch given the same random draws."""

import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from fgsm_jax import Step, devices
from fgsm_jax.methods import idbh
from tests import support

torch = pytest.importorskip("torch")
from benchmarks import torch_methods, torch_parts  # noqa: E402
from fgsm_jax.bridge import official, weights  # noqa: E402


@pytest.mark.parametrize("name", torch_parts.AUGMENTATIONS)
@pytest.mark.parametrize("seed", range(2))
def test_an_augmentation_agrees_with_pytorch(name, seed, float64, monkeypatch):
    def draw(*shape):
        return np.random.default_rng([seed, *shape]).uniform(size=shape)

    monkeypatch.setattr(Step, "uniform", lambda self, shape=(): jax.numpy.array(draw(64, *shape)))
    monkeypatch.setattr(Step, "batch_uniform", lambda self, shape=(): jax.numpy.array(draw(*shape)))
    data = support.random_data(64, (32, 32, 3), seed=seed)
    trainer, state, batch = support.setup(changes={"data.augment": name}, data=data)

    def augmented(state, batch):
        trainer.method.run(step := trainer.open_step(state, batch), {})
        return step.clean, step.targets

    images, targets = support.mapped(augmented, out_specs=devices.SPLIT)(state, batch)
    x = torch.tensor(batch.images / np.float32(255)).double().permute(0, 3, 1, 2)
    y = torch.nn.functional.one_hot(torch.tensor(batch.labels).long()).double()
    expected = torch_parts.AUGMENTATIONS[name](x, y, lambda *shape: torch.tensor(draw(*shape)))
    assert not torch.equal(expected[0], x)
    np.testing.assert_allclose(images, expected[0].permute(0, 2, 3, 1), atol=1e-6)
    np.testing.assert_allclose(targets, expected[1], atol=1e-6)


@pytest.mark.parametrize(
    ("pick", "operation"),
    [
        (0, lambda image: ImageEnhance.Color(image).enhance(1.45)),
        (1, lambda image: ImageEnhance.Sharpness(image).enhance(1.45)),
        (2, lambda image: ImageEnhance.Brightness(image).enhance(1.55)),
        (3, lambda image: ImageEnhance.Contrast(image).enhance(1.55)),
        (4, ImageOps.autocontrast),
        (5, ImageOps.equalize),
    ],
)
def test_the_colour_operations_of_idbh_are_pillows(pick, operation):
    pixels = np.random.default_rng(0).integers(40, 200, (32, 32, 3), np.uint8)
    draws = (jax.numpy.array([u]) for u in ((pick + 0.5) / 8, 0.75, 0.0, 0.0))
    (found,) = idbh._change_colour_or_shape(jax.numpy.array(pixels[None] / 255), *draws)
    np.testing.assert_allclose(
        255 * found, np.asarray(operation(Image.fromarray(pixels))), atol=1.6
    )


@pytest.mark.parametrize("preset", ["awp", "muon"])
@pytest.mark.slow
def test_two_steps_agree_with_pytorch(preset, float64):
    changes = {"model.name": "preact_resnet", "model.width": 4, "model.blocks": "1,1"}
    changes |= {"train.schedule": "constant", "model.activation": "silu"}
    trainer, state, batch = support.setup(preset, changes=changes)
    state = jax.tree.map(lambda x: x.astype(float) if x.dtype == np.float32 else x, state)
    model = official.twin(trainer.classifier(state)).double().train()
    model.load_state_dict(
        {k: torch.tensor(v) for k, v in weights.to_state_dict(state.variables).items()}
    )
    x, y = torch.tensor(batch.images / 255).permute(0, 3, 1, 2), torch.tensor(batch.labels).long()
    context = torch_methods.Context(model, x, y, None, None, {})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4)
    if preset == "muon":
        optimizer = torch_parts.Muon(model.parameters(), 0.1, 0.025)

    def descend(points):
        optimizer.zero_grad()
        context.fit(points).backward()
        optimizer.step()

    for _ in range(2):
        state, _ = support.stepper(trainer)(state, batch)
        with torch_methods._keeping_statistics(model):
            points = context.project(context.stepped(x))
        if preset == "awp":
            with torch_parts.perturbed_weights(model, lambda p=points: context.fit(p)):
                descend(points)
        else:
            descend(points)
    for key, value in weights.to_state_dict(state.variables).items():
        np.testing.assert_allclose(value, model.state_dict()[key], atol=2e-6, err_msg=key)


def test_soft_labels_reach_the_cross_entropy():
    def blurred_labels(step):
        return step.clean, 0.7 * step.targets + 0.3 / step.num_classes

    losses = []
    for changes in ({"data.augment": blurred_labels}, {"method.label_smoothing": 0.3}, {}):
        trainer, state, batch = support.setup(changes=changes)
        losses.append(float(support.stepper(trainer)(state, batch)[1]))
    assert losses[0] == pytest.approx(losses[1], rel=1e-6) and abs(losses[0] - losses[2]) > 1e-3


def test_a_pass_inside_a_users_loop_is_not_cached():
    def attack(step):
        def body(_, points):
            gradient = step.input_gradient(points) + 0 * step.input_gradient(step.clean)
            return step.threat.ascend(points, gradient, step.eps / 4, around=step.clean)

        return jax.lax.fori_loop(0, 10, body, step.start)

    trainer, state, batch = support.setup("pgd10", "gradnorm")
    own = dataclasses.replace(trainer, method=trainer.method._replace(attack=attack))
    losses = (support.stepper(each)(state, batch)[1] for each in (trainer, own))
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_a_smaller_shift_gives_the_nine_nearest_crops_and_their_mirror_images():
    data = support.random_data(128, (32, 32, 3))
    trainer, state, batch = support.setup(
        changes={"data.augment": True, "data.crop_flip_shift": 1 / 32, "train.batch_size": 128},
        data=data,
    )
    moved = np.asarray(support.images_of(trainer)(state, batch)[0])
    padded = np.pad(batch.images / 255, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    crops = [padded[:, i : i + 32, j : j + 32] for i in range(3) for j in range(3)]
    choices = np.stack([crop[:, :, ::way] for crop in crops for way in (1, -1)])
    matches = np.abs(choices - moved).max(axis=(2, 3, 4)) < 1e-6
    assert matches.any(axis=0).all() and matches.any(axis=1).all()
