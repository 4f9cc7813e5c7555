"""A JAX function or an NNX module under attack, spread over this host's devices."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from fgsm_jax import arrays, compilation, devices, files, threat, tracing
from fgsm_jax.devices import SPLIT, WHOLE
from fgsm_jax.errors import InputError, blaming
from fgsm_jax.evaluation import losses
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.models import convolution, description
from fgsm_jax.models.network import Classifier

# XLA leaves a small operation to one core, so these models run faster with more rows. Smaller
# models gain nothing by it, and larger ones would need too much memory.
_WEIGHT_COUNTS_TO_WIDEN = range(1 << 21, 1 << 24)


class JaxModel(AttackedModel):
    """Compiles two programs for all attacks, with the weights as arguments if it is a pytree.

    Nothing compiled outlives this object, since a plain function may read variables that
    change between two evaluations.
    """

    def __init__(
        self,
        function: Any,
        images: np.ndarray,
        labels: np.ndarray,
        mesh: Mesh | None = None,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        is_random: bool = False,
    ) -> None:
        super().__init__(
            function,
            images,
            mesh or devices.mesh_of(jax.local_devices()),
            on_cpu=devices.on_cpu(),
            batch_size=batch_size,
            is_random=is_random,
        )
        key = _parameters(function).get("key")
        self._takes_key = key is not None and (is_random or key.default is key.empty)
        if self._takes_key and not is_random:
            raise InputError("This model takes a key, so it is randomised. Use the suite rand.")
        if isinstance(function, nnx.Module):
            _check_mode(function, is_random)
            if not is_random:
                function = nnx.clone(function)
                function.eval()
        self.is_built_in = isinstance(function, Classifier) and bool(function.network.architecture)

        self._leaves, self._structure = jax.tree.flatten(
            function.prepared() if isinstance(function, Classifier) else function
        )
        weights = [leaf for leaf in self._leaves if _is_array(leaf)]
        self.weights = jax.device_put(weights, NamedSharding(self.mesh, WHOLE))
        self._seed, self._calls, self._fewest_classes = seed, 0, int(labels.max()) + 1
        self._batch = jax.ShapeDtypeStruct((self.sizes[1], *images.shape[1:]), jnp.float32)
        advice = (
            f"It must be a JAX function from images of the shape {self._batch.shape} to logits, "
            "or a torch.nn.Module."
        )
        with blaming("The model", advice):
            self._traced, output = jax.make_jaxpr(
                lambda weights, x: self._call(weights, jax.random.key(0), x), return_shape=True
            )(self.weights, self._batch)
        self.num_classes = output.shape[1]
        if output.dtype in (jnp.bfloat16, jnp.float16):
            self.precision = output.dtype.name
        self._constant_bytes = tracing.count_constant_bytes(self._traced)
        self.forget_traces()
        count = sum(np.size(each) for each in (*jax.tree.leaves(function), *self._traced.consts))
        self.may_widen = devices.on_cpu() and not batch_size and count in _WEIGHT_COUNTS_TO_WIDEN

    def forget_traces(self) -> None:
        self.forward_program = self._compile(lambda logits_fn, points: logits_fn(points), SPLIT)
        self.gradient_program = functools.cache(self._compile_gradient)

    def digest(self) -> str:
        """Whether the function holds its weights as leaves or closes over them."""
        if isinstance(self.function, Classifier):
            return self.function.digest()
        return files.digest(*self.weights, *self._traced.consts)

    def compute_exact_key(self) -> str | None:
        if self.is_built_in:
            return description.digest(self.function)

        def forward(weights: list[jax.Array], key: jax.Array, points: jax.Array) -> jax.Array:
            return self._call(weights, key, points)

        def backward(weights: list[jax.Array], key: jax.Array, points: jax.Array) -> Any:
            logits, pull_back = jax.vjp(functools.partial(self._call, weights, key), points)
            return pull_back(logits)

        # A fixed batch size, so that the key does not depend on the devices.
        batch = jax.ShapeDtypeStruct((2, *self._batch.shape[1:]), jnp.float32)
        arguments = self.weights, jax.random.key(0), batch
        with convolution.direct(True), jax.default_matmul_precision("highest"):
            traces = [tracing.digest(forward, *arguments)]
            # A function without a reverse-mode derivative can still be attacked by Square.
            with contextlib.suppress(ValueError, NotImplementedError):
                traces.append(tracing.digest(backward, *arguments))
        return None if None in traces else files.digest(*self.weights, traces)

    def _forward(self, points: jax.Array, exact: bool) -> jax.Array:
        precision = jax.default_matmul_precision("highest") if exact else devices.search_precision()
        with precision, compilation.skip_cache_if_large(self._constant_bytes):
            return self.forward_program(self.weights, self._next_draw(), points)

    def _gradient(self, loss: losses.Loss, points: jax.Array, labels: Any, targets: Any) -> Any:
        choices = losses.BUILT_IN if loss in losses.BUILT_IN else (loss,)
        question = np.int32(choices.index(loss)), points, labels, targets
        with devices.search_precision(), compilation.skip_cache_if_large(self._constant_bytes):
            return self.gradient_program(choices)(self.weights, self._next_draw(), *question)

    def _compile_gradient(self, choices: tuple[losses.Loss, ...]) -> Any:
        def gradient(
            logits_fn: threat.LogitsFn, choice: Any, points: Any, labels: Any, targets: Any
        ) -> Any:
            logits, pull = jax.vjp(logits_fn, points)
            # The losses cost next to nothing, and on a GPU a branch would wait for the host.
            options = [losses.with_slope(loss, logits, labels, targets) for loss in choices]
            values, slope = (jnp.stack(each)[choice] for each in zip(*options, strict=True))
            return logits, values, pull(slope)[0]

        return self._compile(gradient, WHOLE, SPLIT, SPLIT, SPLIT)

    def _compile(self, function: Callable[..., Any], *specs: Any) -> Any:
        def on_device(weights: list[jax.Array], draw: Any, *args: Any) -> Any:
            key = None
            if self.is_random:
                key = jax.random.fold_in(jax.random.key(self._seed), draw)
                key = jax.random.fold_in(key, jax.lax.axis_index(devices.BATCH_AXIS))
            return function(self._bind(weights, key), *args)

        mapped = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(WHOLE, WHOLE, *specs),
            out_specs=SPLIT,
            check_vma=False,
        )
        return jax.jit(mapped, out_shardings=NamedSharding(self.mesh, SPLIT))

    def _next_draw(self) -> np.uint32 | None:
        self._calls += 1
        return np.uint32(self._calls) if self.is_random else None

    def _bind(self, weights: list[jax.Array], key: Any) -> threat.LogitsFn:
        def logits_fn(points: jax.Array) -> jax.Array:
            outputs = self._call(weights, key, points).astype(points.dtype)
            if self.min_probability:
                return jnp.log(jnp.maximum(outputs, self.min_probability))
            return outputs

        return logits_fn

    def _call(self, weights: list[jax.Array], key: Any, points: jax.Array) -> jax.Array:
        """A randomised model gets `key` as its argument, and mixed into the keys that it holds."""
        if self.is_random:
            bits = jax.random.bits(key)
            weights = [jax.random.fold_in(x, bits) if _is_key(x) else x for x in weights]
        options = {"key": key} if self._takes_key else {}
        # An NNX module may change its own state, which it can only where it was made.
        given = iter(weights)
        leaves = [next(given) if _is_array(leaf) else leaf for leaf in self._leaves]
        output = jax.tree.unflatten(self._structure, leaves)(points, **options)
        return arrays.logits_in(output, len(points), self._fewest_classes)


def _check_mode(module: nnx.Module, is_random: bool) -> None:
    for path, layer in nnx.iter_graph(module):
        is_training = (isinstance(layer, nnx.BatchNorm) and not layer.use_running_average) or (
            isinstance(layer, nnx.Dropout) and layer.rate and not (layer.deterministic or is_random)
        )
        if is_training:
            name = ".".join(map(str, path))
            raise InputError(f"The layer {name} is in training mode. Call model.eval() first.")


def _parameters(function: Any) -> Any:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some compiled functions have no signature.
        return {}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
