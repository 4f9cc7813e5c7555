"""Each method's loss and parameter gradient, against PyTorch given the same random draws."""

import collections
import dataclasses

import jax
import numpy as np
import pytest

from fgsm_jax import Step
from tests import support

torch = pytest.importorskip("torch")
from benchmarks import torch_methods  # noqa: E402


class Draws:
    """The nth draw of an image's size is the same for both frameworks; smaller ones repeat."""

    def __init__(self):
        self.counts = collections.Counter()

    def __call__(self, *shape):
        self.counts[shape] += len(shape) == 4
        return np.random.default_rng([self.counts[shape], *shape]).uniform(size=shape)

    def for_torch(self, *shape):
        if len(shape) == 4:
            return torch.tensor(self(shape[0], *shape[2:], shape[1])).permute(0, 3, 1, 2)
        return torch.tensor(self(*shape))


class Twin(torch.nn.Module):
    """`support.Small`."""

    def __init__(self, network, params):
        super().__init__()
        self.mean, self.std = (
            torch.tensor(v, dtype=torch.float64) for v in (network.mean, network.std)
        )
        self.params = jax.tree.map(
            lambda leaf: torch.tensor(np.array(leaf), requires_grad=True), params
        )
        self.bn = torch.nn.BatchNorm2d(4, affine=False, dtype=torch.float64)

    def conv(self, x):
        kernel = self.params["conv"]["kernel"].permute(3, 2, 0, 1)
        return torch.nn.functional.conv2d(x / self.std.view(3, 1, 1), kernel, stride=2, padding=1)

    def forward(self, x):
        x = self.bn(self.conv(x - self.mean.view(3, 1, 1))).permute(0, 2, 3, 1)
        x = torch.tanh(x * self.params["bn"]["scale"] + self.params["bn"]["bias"])
        return x.flatten(1) @ self.params["out"]["kernel"] + self.params["out"]["bias"]


@pytest.mark.parametrize("name", torch_methods.METHODS)
def test_loss_and_gradient(name, float64, monkeypatch):
    ours, theirs = Draws(), Draws()
    monkeypatch.setattr(Step, "uniform", lambda self, shape=(), fixed=False: ours(8, *shape))
    monkeypatch.setattr(Step, "batch_uniform", lambda self, shape=(): ours(*shape))
    trainer, _, batch = support.setup(*name.split("+"))
    trainer = dataclasses.replace(
        trainer, optimizer=support.keeps_gradient(), num_examples=64, epochs=110
    )
    state = jax.jit(trainer.init)(0)._replace(step=np.int32(3 * 8))
    if "aaer" in name:
        # It acts only where the attack lowers a loss, so turn half of the steps downhill.
        turn = np.array([1.0, -0.5] * 4).reshape(8, 1, 1, 1)
        monkeypatch.setattr(jax.numpy, "sign", lambda g: jax.lax.sign(g) * -turn)
        monkeypatch.setattr(torch.Tensor, "sign", lambda g: torch.sign(g) * torch.tensor(-turn))
    step, first = support.stepper(trainer), state
    model, memory = Twin(trainer.network, state.variables["params"]), {}

    # Later steps bring in each method's state, and NuAT's odd-step attack.
    for number in range(6 if name == "elle_adaptive" else 2):
        images = np.roll(batch.images, number, axis=0) if number != 3 else batch.images // 16 + 120
        state = jax.device_get(state._replace(variables=first.variables))
        state, loss = step(state, batch._replace(images=images))
        theirs.counts.clear()
        model.bn.reset_running_stats()
        x = torch.tensor(images / np.float32(255)).double().permute(0, 3, 1, 2)
        context = torch_methods.Context(
            model, x, torch.tensor(batch.labels).long(), theirs.for_torch, model.conv, memory,
            step=number, epoch=3, classes=4, mean_colour=model.mean,
        )  # fmt: skip
        expected = torch_methods.METHODS[name](context)
        gradients = torch.autograd.grad(expected, jax.tree.leaves(model.params))
        assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
        for actual, gradient in zip(jax.tree.leaves(state.optimizer), gradients, strict=True):
            np.testing.assert_allclose(
                actual, gradient, atol=1e-5 * float(gradient.abs().max()) + 1e-9
            )
    if name == "elle_adaptive":
        assert memory["weight"] > 0
    if "aaer" in name:
        theirs.counts.clear()
        assert expected.item() != pytest.approx(torch_methods.nfgsm(context).item())
