"""A model exported by fgsm_jax. This file needs only torch and safetensors.

from model import load
model = load()  # A torch.nn.Module in eval mode: NCHW images in [0, 1] to logits.
"""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn


def load(folder: str | pathlib.Path = pathlib.Path(__file__).parent) -> nn.Module:
    """Reads model.json and model.safetensors, by default from beside this file."""
    model = build(json.loads(pathlib.Path(folder, "model.json").read_bytes()))
    model.load_state_dict(load_file(pathlib.Path(folder, "model.safetensors")))
    return model.eval()


def build(description: Mapping[str, Any]) -> nn.Module:
    return (CVT if description["architecture"]["name"] == "cvt" else ResNet)(description)


def _activation(spec: Mapping[str, Any]) -> nn.Module:
    if spec["activation"] == "softplus":
        return nn.Softplus(spec["softplus_alpha"])
    return {"relu": nn.ReLU, "silu": nn.SiLU, "elu": nn.ELU, "gelu": nn.GELU}[spec["activation"]]()


class SameConv(nn.Conv2d):
    """Pads by TensorFlow's rule, which gives a strided kernel more at the end."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        size, stride = self.kernel_size[0], self.stride[0]
        totals = [max(size - 1 - (side - 1) % stride, 0) for side in (x.shape[3], x.shape[2])]
        edges = [edge for total in totals for edge in (total // 2, total - total // 2)]
        return super().forward(nn.functional.pad(x, edges))


def _conv(spec: Mapping[str, Any], inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    if spec["padding"] == "same" and stride > 1:
        return SameConv(inputs, outputs, size, stride, bias=False)
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Normalize(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__()
        self.per_image = description["architecture"]["standardize"]
        for name in ("mean", "std"):
            values = torch.tensor(description[name], dtype=torch.get_default_dtype())
            self.register_buffer(name, values.view(1, -1, 1, 1), persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = (images - self.mean) / self.std
        if not self.per_image:
            return x
        variance, mean = torch.var_mean(x, (1, 2, 3), correction=0, keepdim=True)
        return (x - mean) * variance.clamp(min=1 / x[0].numel()).rsqrt()


class Block(nn.Module):
    def __init__(self, spec: Mapping[str, Any], inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.is_plain, self.raw_shortcut = spec["name"] == "resnet", spec["shortcut"] == "raw"
        self.reshapes = stride > 1 or inputs != width
        self.act = _activation(spec)
        self.conv1 = _conv(spec, inputs, width, 3, stride)
        self.conv2 = _conv(spec, width, width, 3, 1)
        self.bn1, self.bn2 = (
            nn.BatchNorm2d(width if self.is_plain else inputs),
            nn.BatchNorm2d(width),
        )
        if self.reshapes:
            self.shortcut = _conv(spec, inputs, width, spec["shortcut_size"], stride)
            self.shortcut_bn = nn.BatchNorm2d(width) if self.is_plain else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_plain:
            residual = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
            return self.act(residual + (self.shortcut_bn(self.shortcut(x)) if self.reshapes else x))
        activated = self.act(self.bn1(x))
        if self.reshapes:
            x = self.shortcut(x if self.raw_shortcut else activated)
        return x + self.conv2(self.act(self.bn2(self.conv1(activated))))


class Bottleneck(nn.Module):
    def __init__(self, spec: Mapping[str, Any], inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.act, self.reshapes = _activation(spec), stride > 1 or inputs != 4 * width
        self.conv1, self.bn1 = _conv(spec, inputs, width, 1, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(spec, width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(spec, width, 4 * width, 1, 1), nn.BatchNorm2d(4 * width)
        if self.reshapes:
            self.shortcut = _conv(spec, inputs, 4 * width, 1, stride)
            self.shortcut_bn = nn.BatchNorm2d(4 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        narrow = self.act(self.bn2(self.conv2(self.act(self.bn1(self.conv1(x))))))
        skip = self.shortcut_bn(self.shortcut(x)) if self.reshapes else x
        return self.act(skip + self.bn3(self.conv3(narrow)))


class ResNet(nn.Module):
    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__()
        spec, layout = description["architecture"], description["layout"]
        self.normalize, self.act = Normalize(description), _activation(spec)
        channels = layout["stem_width"]
        colours, size = description["image_shape"][2], spec["stem_size"]
        self.conv1 = _conv(spec, colours, channels, size, spec["first_stride"])
        block, expansion = (Bottleneck, 4) if spec["bottleneck"] else (Block, 1)
        window = spec["stem_pool"]
        self.pool = nn.MaxPool2d(window, 2, (window - 1) // 2) if window else nn.Identity()
        self.stage_names = [f"layer{stage + 1}" for stage in range(len(layout["stages"]))]
        for name, blocks in zip(self.stage_names, layout["stages"], strict=True):
            stage = nn.Sequential()
            for width, stride in blocks:
                stage.append(block(spec, channels, width, stride))
                channels = expansion * width
            self.add_module(name, stage)
        self.norm_first = spec["name"] == "resnet"
        self.norm_last = not self.norm_first and spec["last_norm"]
        if self.norm_first or self.norm_last:
            self.bn = nn.BatchNorm2d(layout["stem_width"] if self.norm_first else channels)
        self.is_flat = spec["head"] == "flat"
        self.linear = nn.Linear(layout["features"], spec["num_classes"])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.conv1(self.normalize(images))
        if self.norm_first:
            x = self.act(self.bn(x))
        x = self.pool(x)
        for name in self.stage_names:
            x = self.get_submodule(name)(x)
        if self.norm_last:
            x = self.act(self.bn(x))
        if self.is_flat:
            return self.linear(x.permute(0, 2, 3, 1).flatten(1) / (x.shape[2] * x.shape[3]) ** 0.5)
        return self.linear(x.mean((2, 3)))


class Encoder(nn.Module):
    def __init__(self, spec: Mapping[str, Any], heads: int, drop_path: float) -> None:
        super().__init__()
        width, self.heads, self.act = spec["width"], heads, _activation(spec)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.linear1, self.linear2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.drop_path = nn.Dropout(drop_path)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norm1(tokens)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=0.1 * self.training
        )
        ones = tokens.new_ones(len(tokens), 1, 1)
        attended = self.projection(attended.transpose(1, 2).flatten(2))
        tokens = self.norm2(tokens + self.drop_path(ones) * attended)
        return tokens + self.drop_path(ones) * self.linear2(self.act(self.linear1(tokens)))


class CVT(nn.Module):
    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__()
        spec, (height, across, channels) = description["architecture"], description["image_shape"]
        width, patch, depth = spec["width"], spec["first_stride"], spec["blocks"][0]
        self.normalize = Normalize(description)
        self.conv1 = nn.Conv2d(channels, width, patch, patch, bias=False)
        self.patch_bias = nn.Parameter(torch.zeros(width))
        self.positions = nn.Parameter(torch.zeros(height * across // patch**2, width))
        rates = (0.1 * block / max(depth - 1, 1) for block in range(depth))
        heads = description["layout"]["heads"]
        self.encoder = nn.Sequential(*(Encoder(spec, heads, rate) for rate in rates))
        self.norm, self.pool = nn.LayerNorm(width), nn.Linear(width, 1)
        self.linear = nn.Linear(width, spec["num_classes"])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.conv1(self.normalize(images)).flatten(2).transpose(1, 2)
        tokens = self.norm(self.encoder(tokens + self.patch_bias + self.positions))
        return self.linear((self.pool(tokens).softmax(1) * tokens).sum(1))
