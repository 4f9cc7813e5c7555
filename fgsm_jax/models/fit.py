"""How well a forward pass fits the running statistics that its batch norms have stored."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import devices
from fgsm_jax.models import batch_norm, layers
from fgsm_jax.models.network import Network, Variables

# Channels that weight decay has silenced say nothing about the forward pass.
_LEAST_SHARE_OF_VARIANCE = 1e-2


class Fit(NamedTuple):
    """The misfit, and the classes predicted if the pass reached its end."""

    misfit: float
    predictions: np.ndarray | None = None


class _Enough(Exception):
    pass


def measure(
    network: Network,
    variables: Variables,
    images: np.ndarray,
    depth: int | None = None,
    bound: float = math.inf,
) -> Fit:
    """The root mean square, over layers and channels, of two errors.

    One is the error of the activations' mean, in standard deviations. The other is the log of
    the ratio of their standard deviation to the stored one.

    Args:
        network: The forward pass.
        variables: The weights and stored statistics.
        images: A fair sample, as floats.
        depth: Look at this many batch norms only.
        bound: Give up, and return infinity, once the misfit must exceed this.
    """
    count = min(depth or math.inf, len(jax.tree.leaves(variables["batch_stats"])) // 2)
    errors: list[float] = []

    def watch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if isinstance(module, layers.BatchNorm) and context.method_name == "__call__":
            stored = module.variables["batch_stats"]
            errors.append(float(_squared_error(args[0], stored["mean"], stored["var"])))
            if len(errors) == depth or not sum(errors) <= count * bound**2:
                raise _Enough
        return call(*args, **kwargs)

    predictions = None
    exact = dataclasses.replace(network, precision="float32")
    # Without jit, each layer's program is compiled once for all the readings that share it.
    with contextlib.suppress(_Enough), nn.intercept_methods(watch), devices.search_precision():
        predictions = np.asarray(exact.infer(variables, jnp.asarray(images))).argmax(axis=1)
    misfit = math.sqrt(sum(errors) / count)
    return Fit(misfit, predictions) if misfit <= bound else Fit(math.inf)


@jax.jit
def _squared_error(activations: jax.Array, mean: jax.Array, var: jax.Array) -> jax.Array:
    floor = _LEAST_SHARE_OF_VARIANCE * var.mean() + batch_norm.EPSILON
    centres = activations.mean(axis=(1, 2))
    spreads = jnp.square(activations - centres.mean(axis=0)).mean(axis=(1, 2)) + floor
    found = spreads.mean(axis=0)
    error = (centres.mean(axis=0) - mean) ** 2 / (var + floor)
    error += (jnp.log(found / (var + floor)) / 2) ** 2
    # So much would come from the sampling of the images alone.
    noise = (centres.var(axis=0) / (var + floor) + spreads.var(axis=0) / (2 * found) ** 2) / len(
        activations
    )
    return jnp.maximum((error - noise).mean(), 0)
