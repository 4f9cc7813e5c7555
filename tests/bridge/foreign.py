"""Networks as other people's PyTorch scripts write them, with nothing from our own twin."""

import functools

import torch
from torch import nn
from torch.nn import functional

import fgsm_jax


class Block(nn.Module):
    def __init__(self, inputs, width, stride, act, raw):
        super().__init__()
        self.act, self.raw = act, raw
        self.bn1, self.bn2 = nn.BatchNorm2d(inputs), nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.convShortcut = (
            nn.Conv2d(inputs, width, 1, stride, bias=False) if inputs != width else None
        )

    def forward(self, x):
        out = self.act(self.bn1(x))
        skip = x if self.convShortcut is None else self.convShortcut(x if self.raw else out)
        return skip + self.conv2(self.act(self.bn2(self.conv1(out))))


class PreActResNet(nn.Module):
    def __init__(self, *, act=torch.relu, stride=1, raw=False, pool=None, scale=lambda x: x):
        super().__init__()
        self.act, self.pool, self.scale = act, pool or (lambda x: x), scale
        self.conv1 = nn.Conv2d(1, 16, 3, stride, 1, bias=False)
        self.layer1 = nn.Sequential(Block(16, 16, 1, act, raw))
        self.layer2 = nn.Sequential(Block(16, 32, 3 - stride, act, raw))
        self.bn, self.linear = nn.BatchNorm2d(32), nn.Linear(32, 10)

    def forward(self, x):
        x = self.layer2(self.layer1(self.pool(self.conv1(self.scale(x)))))
        return self.linear(self.act(self.bn(x)).mean((2, 3)))


def deepmind_logits(tensors, x, stem, blocks, convolutions, wide):
    """The forward pass of DeepMind's two layouts, from their state dict."""

    def activated(name, x):
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.silu(functional.batch_norm(x, *(tensors[f"{name}.{p}"] for p in parts)))

    def conv(name, x, stride=1):
        kernel = tensors[f"{name}.weight"]
        edges = (0, 1, 0, 1) if stride == 2 else (1, 1, 1, 1)
        padded = functional.pad(x, edges) if kernel.shape[-1] == 3 else x
        return functional.conv2d(padded, kernel, stride=stride)

    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]])[..., None, None]
    x = conv(stem, (x - mean) / std)
    for block, stride in blocks.items():
        h = activated(f"{block}.batchnorm_0", x)
        if f"{block}.shortcut.weight" in tensors:
            x = conv(f"{block}.shortcut", h if wide else x, stride)
        first = conv(f"{block}.{convolutions[0]}", h, stride)
        x = x + conv(f"{block}.{convolutions[1]}", activated(f"{block}.batchnorm_1", first))
    features = activated("batchnorm", x).mean((2, 3))
    return functional.linear(features, tensors["logits.weight"], tensors["logits.bias"])


@functools.cache
def digits():
    return fgsm_jax.load_data(fgsm_jax.compose("digits"))


def as_tensor(images):
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def trained_on_digits(**options):
    torch.manual_seed(0)
    model, (images, labels) = PreActResNet(**options), digits().train
    x, y = as_tensor(images), torch.tensor(labels).long()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    for rows in torch.randint(len(x), (120, 64)):
        optimizer.zero_grad()
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step(), schedule.step()
    return model.eval()
