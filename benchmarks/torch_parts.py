"""Augmentations, AWP and Muon in plain PyTorch, from their formulas.

The benchmarks time these, and the tests compare results with them. `draw` gives uniform numbers
on [0, 1) in a shape, and images are NCHW.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

Draw = Callable[..., Tensor]


def cutout(x: Tensor, y: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
    x, size = x.clone(), x.shape[-1]
    side = round(18 / 32 * size)
    for image, centre in zip(x, (draw(len(x), 2) * size).long().tolist(), strict=True):
        top, left = (at - side // 2 for at in centre)
        image[:, max(top, 0) : top + side, max(left, 0) : left + side] = 0
    return x, y


def cutmix(x: Tensor, y: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
    """`y` holds one-hot or soft labels."""
    partners, size = draw(len(x)).argsort(), x.shape[-1]
    half = int(size / 2 * math.sqrt(1 - draw()))
    rows, columns = (slice(max(at - half, 0), at + half) for at in (draw(2) * size).long().tolist())
    mixed = x.clone()
    mixed[:, :, rows, columns] = x[partners][:, :, rows, columns]
    share = x[0, 0, rows, columns].numel() / size**2
    return mixed, (1 - share) * y + share * y[partners]


def idbh(x: Tensor, y: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
    draws = (draw(len(x), *shape).tolist() for shape in ((7,), (4,), (), (11, 2)))
    images = []
    for image, geometry, change, erasing, boxes in zip(x, *draws, strict=True):
        image = _change(_crop_and_shift(image, *geometry), *change)
        images.append(_erase(image, boxes) if erasing < 0.5 else image)
    return torch.stack(images), y


def _crop_and_shift(image: Tensor, flip: float, total: float, split: float, *at: float) -> Tensor:
    image, size = image.flip(2) if flip < 0.5 else image, image.shape[-1]
    lost = int(total * (round(10 / 32 * size) + 1))
    across = int(split * (lost + 1))
    down = lost - across
    top, new_top, left, new_left = (
        int(u * (room + 1)) for u, room in zip(at, (down, down, across, across), strict=True)
    )
    window = image[:, top : top + size - down, left : left + size - across]
    return functional.pad(window, (new_left, across - new_left, new_top, down - new_top))


def _change(image: Tensor, pick: float, strength: float, side: float, axis: float) -> Tensor:
    grey, sign = 0.2989 * image[0] + 0.587 * image[1] + 0.114 * image[2], -1 if side < 0.5 else 1

    def enhance(dull: Tensor | float, least: float) -> Tensor:
        factor = least + (1.9 - least) * strength
        return (factor * image + (1 - factor) * dull).clamp(0, 1)

    match int(8 * pick):
        case 0:
            return enhance(grey, 0.1)
        case 1:
            kernel = image.new_tensor([[1, 1, 1], [1, 5, 1], [1, 1, 1]]).expand(3, 1, 3, 3) / 13
            blurred = image.clone()
            blurred[:, 1:-1, 1:-1] = functional.conv2d(image, kernel, groups=3)
            return enhance(blurred, 0.1)
        case 2:
            return enhance(0.0, 0.5)
        case 3:
            return enhance(grey.mean(), 0.5)
        case 4:
            spans = ((plane, plane.min(), plane.max()) for plane in image)
            return torch.stack(
                [(p - low) / (high - low) if high > low else p for p, low, high in spans]
            )
        case 5:
            return (
                torch.stack([_equalize((255 * plane).round().long()) for plane in image]).to(image)
                / 255
            )
        case 6:
            slant = math.tan(sign * (0.05 + 0.1 * strength))
            return _affine(image, [[1, slant * (axis >= 0.5)], [slant * (axis < 0.5), 1]])
    angle = sign * math.radians(1 + int(10 * strength))
    return _affine(image, [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def _equalize(levels: Tensor) -> Tensor:
    counts = levels.flatten().bincount(minlength=256)
    step = int(counts[counts > 0][:-1].sum()) // 255
    if not step:
        return levels
    return functional.pad((counts.cumsum(0) + step // 2) // step, (1, 0)).clamp(max=255)[levels]


def _affine(image: Tensor, matrix: list[list[float]]) -> Tensor:
    theta = functional.pad(image.new_tensor([matrix]), (0, 1))
    grid = functional.affine_grid(theta, [1, *image.shape], align_corners=False)
    return functional.grid_sample(image[None], grid, "nearest", align_corners=False)[0]


def _erase(image: Tensor, draws: list[list[float]]) -> Tensor:
    size, image = image.shape[-1], image.clone()
    for area, shape in draws[1:]:
        pixels, ratio = (
            size**2 * (0.02 + 0.31 * area),
            math.exp(math.log(0.3) + shape * math.log(11)),
        )
        sides = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
        if max(sides) < size:
            top, left = (int(u * (size - s + 1)) for u, s in zip(draws[0], sides, strict=True))
            image[:, top : top + sides[0], left : left + sides[1]] = 0
            break
    return image


AUGMENTATIONS = {each.__name__: each for each in (cutout, cutmix, idbh)}


@contextlib.contextmanager
def perturbed_weights(model: torch.nn.Module, loss: Callable[[], Tensor]) -> Iterator[None]:
    """AWP. The optimiser's step goes inside the block."""
    weights = [each for each in model.parameters() if each.ndim > 1]
    statistics = [each.clone() for each in model.buffers()]
    gradients = torch.autograd.grad(loss(), weights)
    with torch.no_grad():
        for buffer, before in zip(model.buffers(), statistics, strict=True):
            buffer.copy_(before)
        changes = [
            0.01 * w.norm() * g / (g.norm() + 1e-18)
            for w, g in zip(weights, gradients, strict=True)
        ]
        torch._foreach_add_(weights, changes)
    yield
    with torch.no_grad():
        torch._foreach_sub_(weights, changes)


class Muon(torch.optim.SGD):
    """Muon for convolution kernels, and Nesterov SGD for the other parameters."""

    def __init__(self, parameters: Iterable[Tensor], rate: float, kernel_rate: float) -> None:
        parameters = list(parameters)
        others = [each for each in parameters if each.ndim != 4]
        super().__init__(others, rate, 0.9, weight_decay=5e-4, nesterov=True)
        self.kernel_rate = kernel_rate
        self.kernels = [(each, torch.zeros_like(each)) for each in parameters if each.ndim == 4]

    @torch.no_grad()
    def step(self) -> None:
        super().step()
        for kernel, momentum in self.kernels:
            momentum.mul_(0.8).add_(kernel.grad)
            x = (kernel.grad + 0.8 * momentum).reshape(len(kernel), -1)
            is_tall = x.shape[0] > x.shape[1]
            x = (x.T if is_tall else x) / (x.norm() + 1e-7)
            for _ in range(3):
                gram = x @ x.T
                x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
            kernel.mul_(math.sqrt(len(kernel)) / kernel.norm())
            kernel.sub_((x.T if is_tall else x).reshape(kernel.shape), alpha=self.kernel_rate)
            kernel.grad = None
