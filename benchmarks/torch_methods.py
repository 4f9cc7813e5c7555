"""Every training method in plain PyTorch, from its formulas, with no pass made twice.

The benchmarks time these, and the tests compare losses and gradients with them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclasses.dataclass
class Context:
    """One batch. `draw` gives uniform numbers on [0, 1) in a shape."""

    model: Any
    x: Tensor
    y: Tensor
    draw: Callable[..., Tensor]
    first_layer: Callable[[Tensor], Tensor]
    state: dict[str, Any]
    eps: float = 8 / 255
    step: int = 0
    epoch: int = 0
    epochs: int = 110
    classes: int = 10
    mean_colour: Tensor | None = None

    def noise(self) -> Tensor:
        return 2 * self.draw(*self.x.shape) - 1

    def project(self, points: Tensor) -> Tensor:
        return points.clamp(self.x - self.eps, self.x + self.eps).clamp(0, 1).detach()

    def ce(self, logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits, self.y, reduction="none")

    def gradient(
        self, points: Tensor, loss: Callable[[Tensor], Tensor] | None = None, **options: bool
    ) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        logits = self.model(points)
        return torch.autograd.grad((loss or self.ce)(logits).sum(), points, **options)[0], logits

    def stepped(self, points: Tensor, ratio: float = 1.0) -> Tensor:
        return points + ratio * self.eps * self.gradient(points)[0].sign()

    def fit(self, points: Tensor) -> Tensor:
        return self.ce(self.model(points)).mean()


def fgsm(c: Context) -> Tensor:
    return c.fit(c.project(c.stepped(c.x)))


def fast(c: Context) -> Tensor:
    return c.fit(c.project(c.stepped((c.x + c.eps * c.noise()).clamp(0, 1), 1.25)))


def mask(c: Context, ratio: float = 0.3) -> Tensor:
    kept = c.draw(len(c.x), 1, *c.x.shape[2:]) >= ratio
    return c.fit(c.stepped(c.x.where(kept, c.mean_colour.view(-1, 1, 1))).clamp(0, 1))


def pgd10(c: Context) -> Tensor:
    points = (c.x + c.eps * c.noise()).clamp(0, 1)
    for _ in range(10):
        points = c.project(c.stepped(points, 0.25))
    return c.fit(points)


def pgd10_l2(c: Context, eps: float = 0.5) -> Tensor:
    def unit(rows: Tensor) -> Tensor:
        return functional.normalize(rows.flatten(1), eps=1e-30).view_as(rows)

    numbers = c.draw(len(c.x), c.x[0].numel() + 1)
    normal = torch.special.ndtri(numbers[:, 1:].clamp(min=1e-7))
    direction = unit(normal).view_as(c.x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    points = (c.x + eps * numbers[:, 0].view(-1, 1, 1, 1) * direction).clamp(0, 1)
    for _ in range(10):
        change = points + eps / 4 * unit(c.gradient(points)[0].contiguous()) - c.x
        points = (c.x + change.renorm(2, 0, eps)).clamp(0, 1)
    return c.fit(points)


def gradalign(c: Context) -> Tensor:
    clean = c.gradient(c.x)[0]
    noisy = c.gradient(c.x + c.eps * c.noise(), create_graph=True)[0]
    cosine = functional.cosine_similarity(clean.flatten(1), noisy.flatten(1))
    return c.fit(c.project(c.x + c.eps * clean.sign())) + 0.2 * (1 - cosine.mean())


def gradnorm(c: Context) -> Tensor:
    gradient = c.gradient(c.x, create_graph=True)[0]
    return (
        c.fit(c.project(c.x + c.eps * gradient.sign()))
        + 0.3 * gradient.flatten(1).norm(dim=1).mean()
    )


def weightnorm(c: Context) -> Tensor:
    points = c.project(c.stepped(c.x))
    return c.fit(points) + 9 * c.first_layer(points - c.x).abs().mean()


def alp(c: Context) -> Tensor:
    gradient, clean = c.gradient(c.x, retain_graph=True)
    logits = c.model(c.project(c.x + c.eps * gradient.sign()))
    return c.ce(logits).mean() + functional.l1_loss(logits, clean)


def nfgsm(c: Context) -> Tensor:
    return c.fit(c.stepped((c.x + 2 * c.eps * c.noise()).clamp(0, 1)).clamp(0, 1))


def nuat(c: Context) -> Tensor:
    def penalty(a: Tensor, b: Tensor) -> Tensor:
        change = (a - b).to(c.x.dtype)
        return 4 * c.epoch / c.epochs * torch.linalg.matrix_norm(change, "nuc") / len(change)

    start = (c.x + c.eps / 2 * c.noise().sign()).clamp(0, 1)
    with _keeping_statistics(c.model):
        clean = c.model(c.x)
    c.model.eval()
    gradient, _ = c.gradient(start, lambda z: c.ce(z) + c.step % 2 * penalty(clean.detach(), z))
    c.model.train()
    return c.ce(clean).mean() + penalty(clean, c.model(c.project(start + c.eps * gradient.sign())))


def pgi(c: Context) -> Tensor:
    def smoothed(logits: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits, c.y, label_smoothing=0.4 * c.classes / (c.classes - 1)
        )

    start = c.x + c.state.get("offset", c.eps * c.noise().sign())
    gradient, before = c.gradient(start, smoothed, retain_graph=True)
    momentum = gradient / gradient.abs().sum() + 0.3 * c.state.get("momentum", 0)
    c.state.update(momentum=momentum, offset=c.project(start + c.eps * momentum.sign()) - c.x)
    after = c.model(c.project(start + c.eps * gradient.sign()))
    return smoothed(after) + 10 * functional.mse_loss(after, before)


def liet(c: Context) -> Tensor:
    def smoothed(logits: Tensor, labels: Tensor = c.y) -> Tensor:
        true = functional.one_hot(labels, c.classes)
        rest = (1 - true) * (1 - c.draw(*true.shape))
        return functional.cross_entropy(logits, 0.4 * true + 0.6 * rest / rest.sum(1, keepdim=True))

    if c.step % 20 == 0:
        c.model.eval()
        grey, classes = c.x.new_full((c.classes, *c.x.shape[1:]), 0.5), torch.arange(c.classes)
        gradient, _ = c.gradient(grey, lambda z: smoothed(z, classes.to(c.y)))
        c.state["patterns"] = c.eps * gradient.sign()
        c.model.train()
    share, sign = 0.1 + 0.4 * c.draw(), (c.draw() - 0.5).sign()
    offset = torch.where(c.draw(*c.x.shape) < share, c.eps * c.noise(), c.state["patterns"][c.y])
    start = (c.x + sign * offset).clamp(0, 1)
    gradient, before = c.gradient(start, smoothed, retain_graph=True)
    after = c.model(c.project(start + c.eps * gradient.sign()))
    p, q = before.softmax(1), after.softmax(1)
    middle = ((p + q) / 2).log()
    divergence = sum(functional.kl_div(middle, each, reduction="batchmean") for each in (p, q)) / 2
    return smoothed(after) + 100 * (c.epoch + 1) / c.epochs * divergence


def _linearity_error(c: Context) -> Tensor:
    a, b, t = c.x + c.eps * c.noise(), c.x + c.eps * c.noise(), c.draw(len(c.x))
    between = torch.lerp(a, b, t.view(-1, 1, 1, 1))
    at_a, at_b, at_between = map(c.ce, c.model(torch.cat([a, b, between])).chunk(3))
    return (at_between - (1 - t) * at_a - t * at_b).square().mean()


def elle(c: Context) -> Tensor:
    return fgsm(c) + 1000 * _linearity_error(c)


def elle_adaptive(c: Context) -> Tensor:
    weight, past = c.state.get("weight", 0.0), c.state.setdefault("errors", [])
    fit, error = fgsm(c), _linearity_error(c)
    errors = torch.tensor(past, dtype=torch.float64)
    spiked = len(past) >= 3 and error > errors.mean() + 2 * errors.std(correction=0)
    c.state["weight"] = 4000.0 if spiked else 0.99 * weight
    past.append(error.item())
    return fit + weight * error


def aaer(c: Context) -> Tensor:
    """On N-FGSM."""
    start = (c.x + 2 * c.eps * c.noise()).clamp(0, 1)
    gradient, before = c.gradient(start)
    after = c.model((start + c.eps * gradient.sign()).clamp(0, 1))
    fall, change = (c.ce(before) - c.ce(after)).detach(), (after - before.detach()).square().sum(1)
    odd, loss = fall > 0, c.ce(after).mean()
    if odd.any() and not odd.all():
        excess = (change[odd].mean() - change[~odd].mean().detach()).relu()
        loss = loss + odd.to(loss.dtype).mean() * (1.5 * fall[odd].mean() + 0.15 * excess)
    return loss


def trades(c: Context) -> Tensor:
    def divergence(clean: Tensor, moved: Tensor) -> Tensor:
        return functional.kl_div(moved.log_softmax(1), clean.softmax(1), reduction="batchmean")

    c.model.eval()
    with torch.no_grad():
        reference = c.model(c.x)
    points = c.x + 0.001 * torch.special.ndtri(c.draw(*c.x.shape).clamp(min=1e-7))
    for _ in range(10):
        gradient, _ = c.gradient(points, lambda z: divergence(reference, z))
        points = c.project(points + 0.007 / 0.031 * c.eps * gradient.sign())
    c.model.train()
    clean = c.model(c.x)
    return c.ce(clean).mean() + 6 * divergence(clean, c.model(points))


@contextlib.contextmanager
def _keeping_statistics(model: nn.Module) -> Iterator[None]:
    """For a training-mode pass that comes before an inference-mode one in the same step."""
    norms = {
        layer: layer.momentum for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)
    }
    for layer in norms:
        layer.momentum = 0.0
    yield
    for layer, momentum in norms.items():
        layer.momentum = momentum


METHODS: dict[str, Callable[[Context], Tensor]] = {
    **{method.__name__: method for method in (fgsm, fast, mask, pgd10, gradalign, gradnorm)},
    **{method.__name__: method for method in (weightnorm, alp, nfgsm, nuat, pgi, liet, elle)},
    "mask_fixed": lambda c: mask(c, 0.5),
    "elle_adaptive": elle_adaptive,
    "nfgsm+aaer": aaer,
    "trades": trades,
    "pgd10+l2": pgd10_l2,
}
"""By the presets that they match."""
