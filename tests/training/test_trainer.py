import dataclasses

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax.models import BatchNorm
from tests import support

CIFAR_LIKE = support.random_data(8, (32, 32, 3), classes=8)


@pytest.mark.parametrize(
    "presets",
    [
        "fast+gradalign+gradnorm",
        "pgd10+ema",
        "nuat",
        "pgi",
        "liet",
        "nfgsm+aaer+elle_adaptive",
        "trades",
        "trades+cutmix+awp",
        "idbh+muon",
        "pgd10+l2+cutout",
    ],
)
@pytest.mark.slow_after_first
def test_four_devices_give_what_one_gives(presets, float64):
    augment = fgsm_jax.load_config(presets).data.augment or True
    changes = {"data.augment": augment, "train.learning_rate": 0.01}
    trainer, state, batch = support.setup(*presets.split("+"), changes=changes)
    batch = batch._replace(indices=np.random.default_rng(0).permutation(batch.indices))
    states = []
    for count in (1, 4):
        step, now = support.stepper(trainer, count), jax.device_get(state)
        for _ in range(3):
            now = jax.device_get(step(now, batch)[0])
        states.append(now)
    chex.assert_trees_all_close(*states, atol=1e-8)
    assert not np.allclose(now.variables["params"]["out"]["bias"], 0)


@pytest.mark.parametrize(
    "model",
    [
        {"model.name": "preact_resnet", "model.blocks": "1,1"},
        {"model.name": "cvt", "model.blocks": 2, "model.first_stride": 4},
    ],
    ids=["resnet", "cvt"],
)
@pytest.mark.slow
def test_the_same_step_runs_under_pmap(model):
    trainer, state, batch = support.setup("mask", changes={**model, "model.width": 8})
    expected, loss = support.stepper(trainer)(state, batch)
    copies = jax.tree.map(lambda leaf: np.stack([leaf] * 4), state)
    shares = jax.tree.map(lambda leaf: leaf.reshape(4, 2, *leaf.shape[1:]), batch)
    states, losses = jax.device_get(jax.pmap(trainer.step, fgsm_jax.BATCH_AXIS)(copies, shares))
    np.testing.assert_allclose(losses, [loss] * 4, rtol=1e-5)
    last = jax.tree.map(lambda leaf: leaf[3], states.variables)
    chex.assert_trees_all_close(last, jax.device_get(expected.variables), atol=1e-5)


@pytest.mark.parametrize("presets", [("fgsm",), ("wrn", "str2", "smooth")])
def test_a_step_agrees_with_pytorch(presets):
    torch = pytest.importorskip("torch")
    from fgsm_jax.bridge import official, weights

    name = "wide_resnet" if "wrn" in presets else "preact_resnet"
    changes = {"model.name": name, "model.width": 16, "model.blocks": "2,1,1"}
    trainer, state, batch = support.setup(*presets, changes=changes, data=CIFAR_LIKE)
    model = official.twin(trainer.classifier(state))
    x = torch.tensor(batch.images / np.float32(255)).permute(0, 3, 1, 2).requires_grad_()
    y = torch.tensor(batch.labels).long()
    np.testing.assert_allclose(
        trainer.classifier(state)(batch.images), model(x).detach(), atol=1e-4
    )

    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model.train()(x), y), x)
    expected = (x + support.EPS * gradient.sign()).clamp(0, 1).detach().permute(0, 2, 3, 1).numpy()
    adversarial = support.images_of(trainer)(state, batch)[2]
    assert (np.abs(adversarial - expected) < 1e-6).mean() >= 0.999

    given = dataclasses.replace(trainer, method=trainer.method._replace(attack=lambda _: expected))
    model = official.twin(trainer.classifier(state)).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    torch.nn.functional.cross_entropy(
        model(torch.tensor(expected).permute(0, 3, 1, 2)), y
    ).backward()
    optimizer.step()
    updated = weights.to_state_dict(support.stepper(given)(state, batch)[0].variables)
    for key, value in updated.items():
        np.testing.assert_allclose(value, model.state_dict()[key], atol=1e-5, err_msg=key)


class NormFirst(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        x = BatchNorm(name="bn")(images + 1, train)
        return nn.Dense(self.num_classes)(x.reshape(len(x), -1))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 0.1),
        ({"method.attack_mode": "eval"}, 0.1),
        ({"method.all_passes_move_statistics": True}, 0.19),
    ],
)
def test_running_statistics_move_once_a_step_by_default(changes, expected):
    # The normalised images have mean 0, and a step of 0 keeps them so.
    fields = {"model.name": NormFirst, "method.step_ratio": 0, **changes}
    trainer, state, batch = support.setup(changes=fields)
    moved = support.stepper(trainer)(state, batch)[0].variables["batch_stats"]["bn"]["mean"]
    np.testing.assert_allclose(moved, expected, atol=1e-5)


def test_the_average_is_a_plain_mean_until_its_window_fills():
    trainer, state, batch = support.setup(changes={"train.average_window": 0.2})
    step, kernels = support.stepper(trainer), []
    for _ in range(3):
        state, _ = step(state, batch)
        kernels.append(state.variables["params"]["out"]["kernel"])
    averaged = trainer.classifier(state).variables["params"]["out"]["kernel"]
    np.testing.assert_allclose(averaged, (kernels[0] + kernels[1]) / 4 + kernels[2] / 2, atol=1e-6)
