"""The Compact Vision Transformer of Hassani et al.; CVT-7/4 at the `cvt` preset."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from fgsm_jax import arrays, randomness
from fgsm_jax.models import batch_norm, layers
from fgsm_jax.models.architecture import CVT_HEADS, Architecture

_ATTENTION_DROPOUT = 0.1
_LAST_DROP_PATH = 0.1


def _dense(features: int, name: str, x: jax.Array, use_bias: bool = True) -> jax.Array:
    init = nn.initializers.normal(0.02)
    dense = nn.Dense(features, use_bias, x.dtype, float, kernel_init=init, name=name)
    return dense(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], features)


def _layer_norm(name: str, x: jax.Array) -> jax.Array:
    return nn.LayerNorm(batch_norm.EPSILON, x.dtype, float, name=name)(x)


class Encoder(nn.Module):
    """Attention and a two-layer network. The second norm is on the main path, as upstream."""

    architecture: Architecture
    drop_path: float

    @nn.compact
    def __call__(self, tokens: jax.Array, keys: jax.Array | None) -> jax.Array:
        spec = self.architecture
        act = layers.activation(spec.activation, spec.softplus_alpha)

        def drop(x: jax.Array, rate: float, shape: tuple[int, ...], stream: int) -> jax.Array:
            if keys is None or rate == 0:
                return x
            draw = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, shape))
            kept = arrays.per_image(draw(randomness.fold_in(keys, stream)), x)
            return jnp.where(kept, x / (1 - rate), 0)

        qkv = _dense(3 * spec.width, "qkv", _layer_norm("norm1", tokens), use_bias=False)
        query, key, value = qkv.reshape(*qkv.shape[:2], 3, CVT_HEADS, -1).transpose(2, 0, 3, 1, 4)
        scores = query @ key.swapaxes(2, 3) / math.sqrt(query.shape[-1])
        weights = jax.nn.softmax(layers.widened(scores)).astype(tokens.dtype)
        attended = drop(weights, _ATTENTION_DROPOUT, weights.shape[1:], 0) @ value
        attended = _dense(spec.width, "projection", attended.swapaxes(1, 2).reshape(tokens.shape))

        tokens = _layer_norm("norm2", tokens + drop(attended, self.drop_path, (), 1))
        hidden = act(_dense(2 * spec.width, "linear1", tokens))
        return tokens + drop(_dense(spec.width, "linear2", hidden), self.drop_path, (), 2)


class CVT(nn.Module):
    """Square patches of side `first_stride`, `blocks[0]` encoders, and a learned pooling."""

    architecture: Architecture

    def setup(self) -> None:
        patch = self.architecture.first_stride
        init = nn.initializers.variance_scaling(2, "fan_in", "normal")
        self.conv1 = layers.Conv(self.architecture.width, patch, patch, 0, init)

    def first_layer(self, images: jax.Array) -> jax.Array:
        return self.conv1(images)

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        spec = self.architecture
        tokens = self.first_layer(images).reshape(len(images), -1, spec.width)
        bias_init = layers.uniform_bias(spec.first_stride**2 * images.shape[-1])
        bias = self.param("patch_bias", bias_init, (spec.width,))
        positions = self.param("positions", nn.initializers.normal(0.2), tokens.shape[1:], float)
        tokens += (bias + positions).astype(tokens.dtype)

        depth = spec.blocks[0]
        for block in range(depth):
            keys = (
                randomness.fold_in(self.get_variable("example", "keys"), block) if train else None
            )
            drop_path = _LAST_DROP_PATH * block / max(depth - 1, 1)
            tokens = Encoder(spec, drop_path, name=f"encoder_{block}")(tokens, keys)

        tokens = layers.widened(_layer_norm("norm", tokens))
        shares = jax.nn.softmax(_dense(1, "pool", tokens), axis=1)
        return _dense(spec.num_classes, "linear", (shares * tokens).sum(axis=1))
