"""PreActResNet, WideResNet and the plain ResNet, which differ in widths and block order."""

import functools
import math

import flax.linen as nn
import jax

from fgsm_jax.models import layers
from fgsm_jax.models.architecture import Architecture


def _conv(spec: Architecture, width: int, size: int, stride: int, name: str | None) -> layers.Conv:
    fan_out_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")
    init = fan_out_normal if spec.name == "wide_resnet" else layers.fan_in_uniform
    padding = "same" if spec.padding == "same" and stride > 1 else None
    return layers.Conv(width, size, stride, padding, init, name=name)


class Block(nn.Module):
    """Two 3x3 convolutions beside a shortcut."""

    architecture: Architecture
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        spec = self.architecture
        act = layers.activation(spec.activation, spec.softplus_alpha)
        conv = functools.partial(_conv, spec, self.width)
        conv1, conv2 = conv(3, self.stride, "conv1"), conv(3, 1, "conv2")
        bn1, bn2 = layers.BatchNorm(name="bn1"), layers.BatchNorm(name="bn2")
        shortcut = conv(spec.shortcut_size, self.stride, "shortcut")
        reshapes = self.stride > 1 or x.shape[-1] != self.width

        if spec.name == "resnet":
            residual = bn2(conv2(bn1(conv1(x), train, act)), train)
            if reshapes:
                x = layers.BatchNorm(name="shortcut_bn")(shortcut(x), train)
            return act(x + residual)

        activated = bn1(x, train, act)
        if reshapes:
            x = shortcut(activated if spec.shortcut == "activated" else x)
        return x + conv2(bn2(conv1(activated), train, act))


class Bottleneck(Block):
    """A 1x1, a strided 3x3 and a 1x1 convolution to four times the width, as in ResNet-50."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        spec = self.architecture
        act = layers.activation(spec.activation, spec.softplus_alpha)

        def unit(
            x: jax.Array, conv: str, norm: str, width: int, size: int, stride: int
        ) -> jax.Array:
            return layers.BatchNorm(name=norm)(_conv(spec, width, size, stride, conv)(x), train)

        residual = act(unit(x, "conv1", "bn1", self.width, 1, 1))
        residual = act(unit(residual, "conv2", "bn2", self.width, 3, self.stride))
        residual = unit(residual, "conv3", "bn3", 4 * self.width, 1, 1)
        if self.stride > 1 or x.shape[-1] != 4 * self.width:
            x = unit(x, "shortcut", "shortcut_bn", 4 * self.width, 1, self.stride)
        return act(x + residual)


class ResNet(nn.Module):
    """Any of the residual networks. With a pooled head, it takes images of any size."""

    architecture: Architecture

    def setup(self) -> None:
        spec = self.architecture
        self.conv1 = _conv(spec, spec.stem_width, spec.stem_size, spec.first_stride, None)

    def first_layer(self, images: jax.Array) -> jax.Array:
        return self.conv1(images)

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        spec = self.architecture
        act = layers.activation(spec.activation, spec.softplus_alpha)
        norm = layers.BatchNorm(name="bn")

        x = self.first_layer(layers.standardize(images) if spec.standardize else images)
        if spec.name == "resnet":
            x = norm(x, train, act)
        if spec.stem_pool:
            x = layers.max_pool(x, spec.stem_pool)
        block_kind = Bottleneck if spec.bottleneck else Block
        for stage, blocks in enumerate(spec.stages(), start=1):
            for block, (width, stride) in enumerate(blocks):
                x = block_kind(spec, width, stride, name=f"layer{stage}_{block}")(x, train)
        if spec.name != "resnet" and spec.last_norm:
            x = norm(x, train, act)

        x = layers.widened(x)
        if spec.head == "flat":
            # The scale keeps the features' norm, and so the head's best rate, near a pooled one's.
            features = x.reshape(len(x), -1) / math.sqrt(x.shape[1] * x.shape[2])
        else:
            features = x.mean(axis=(1, 2))
        is_wide = spec.name == "wide_resnet"
        return nn.Dense(
            spec.num_classes,
            kernel_init=layers.fan_in_uniform,
            bias_init=nn.initializers.zeros if is_wide else layers.uniform_bias(features.shape[-1]),
            param_dtype=float,
            name="linear",
        )(features)
