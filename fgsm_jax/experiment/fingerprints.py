"""What a run's plug-ins compute, as hashes of their traces.

A trace is made in float32, for one device and with plain convolutions, so its hash does not depend
on the hardware. A hash is None if the trace calls host code, which no trace shows.
"""

import dataclasses
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from fgsm_jax import devices, files, parts, tracing
from fgsm_jax.config import presets, slots
from fgsm_jax.errors import blaming
from fgsm_jax.models import convolution, description
from fgsm_jax.models.network import Classifier, Network
from fgsm_jax.training.trainer import Batch, Trainer
from fgsm_jax.version import __version__

Hashes = Mapping[str, str | None]
Comparison = Literal["same", "changed", "unverified"]

STEP = "step"
STEP_SLOTS = [
    slot for slot in slots.BUILT_IN if slot not in ("data.name", "data.extra", "model.name")
]


def hash_plugins(config: ConfigDict, trainer: Trainer) -> dict[str, str | None]:
    """Returns the hash of a plug-in model, and that of the train step if it has other plug-ins."""
    hashes = {}
    if not trainer.network.architecture:
        field = "model.init_from" if config.model.init_from else "model.name"
        hashes[field] = of_model(trainer.network)
    names = [
        f"{parts.name_of(use.value)} in {use.label}"
        for use in slots.uses(presets.to_flat(config))
        if use.is_plugin and use.slot in STEP_SLOTS
    ]
    if names:
        with blaming(f"The plug-in {' or '.join(names)}"):
            hashes[STEP] = _hash_train_step(trainer)
    return hashes


def compare_hashes(stored: Mapping[str, Hashes], hashes: Hashes) -> Comparison:
    """Compares hashes made here with a run's, which are stored by `get_tracer`.

    Equal hashes prove equal computations. Unequal ones prove a change only under one tracer.
    """
    if not (stored and hashes):
        return "changed" if stored or hashes else "same"
    if stored.get(get_tracer(), hashes) != hashes:
        return "changed"
    return "same" if hashes in stored.values() and None not in hashes.values() else "unverified"


def get_tracer() -> str:
    """Returns the versions of the code that shapes a trace."""
    libraries = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax"))
    return f"{', '.join(libraries)}, fgsm_jax {__version__}"


def of_classifier(classifier: Classifier) -> tuple[str, bool]:
    """Returns a hash of the weights and the network, and whether it covers all that it computes."""
    network = classifier.network
    code = None if network.architecture else of_model(network)
    return files.digest(description.digest(classifier), code), bool(network.architecture or code)


def of_model(network: Network) -> str | None:
    """Covers the initial weights, both modes, and the gradients."""
    plain = dataclasses.replace(network, mean=(0.0,), std=(1.0,), precision="float32")

    def passes(key: jax.Array, images: jax.Array) -> Any:
        def outputs(variables: Any, x: jax.Array) -> Any:
            trained = plain.train(variables, x, jax.random.split(key, len(x)))
            has_first_layer = hasattr(plain.module, "first_layer")
            first = plain.first_layer_change(variables, x) if has_first_layer else None
            return trained, plain.infer(variables, x), first

        variables = plain.init(key)
        values, pull_back = jax.vjp(
            lambda params, x: outputs({**variables, "params": params}, x),
            variables["params"],
            images,
        )
        return variables, values, pull_back(values)

    with blaming(f"The model {type(network.module).__name__}"):
        return _digest(
            passes, jax.ShapeDtypeStruct((2, *network.image_shape), jnp.result_type(float))
        )


def _hash_train_step(trainer: Trainer) -> str | None:
    """Covers the initial state and one update."""
    network = dataclasses.replace(trainer.network, precision="float32")
    # The titles of losses are the plug-ins' names, and would order the logged scalars.
    trainer = dataclasses.replace(
        trainer, network=network, method=trainer.method._replace(titles={})
    )

    def init_and_step(key: jax.Array, state: Any, batch: Batch) -> Any:
        return trainer.init(state.seed), trainer.step(state, batch)

    return _digest(init_and_step, jax.eval_shape(trainer.init, 0), trainer.batch_shapes())


def _digest(function: Callable[..., Any], *shapes: Any) -> str | None:
    """Traces `function(key, *shapes)` as the only device on the batch axis."""
    with convolution.direct(True), jax.default_matmul_precision(None):
        mapped = devices.on_one_device(function)
        return tracing.digest(mapped, jax.eval_shape(jax.random.key, 0), *shapes)
