"""A run's arithmetic, counted from its traced programs, from which a sweep estimates its time."""

import time

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from fgsm_jax import devices, tracing
from fgsm_jax.data.dataset import Dataset
from fgsm_jax.evaluation import suites
from fgsm_jax.experiment import held_out, stored, wiring
from fgsm_jax.models import convolution, transfer
from fgsm_jax.training.trainer import Trainer

_MONITOR_PASSES = 26
_SURVIVING_SHARE = 0.5
_SHARE_OF_PEAK = 0.25


def trainer_of(config: ConfigDict, data: Dataset) -> Trainer:
    if not config.model.init_from:
        return wiring.make_trainer(config, data)
    initial = transfer.adapted(stored.load(config.model.init_from), *data.outline[:2], config.seed)
    return wiring.make_trainer(config, data, initial.network)


def operations(config: ConfigDict, data: Dataset) -> tuple[float, float]:
    """Floating-point operations to train, and to evaluate if half the examples are robust."""
    trainer = trainer_of(config, data)
    network = trainer.network
    image = jax.ShapeDtypeStruct((1, *network.image_shape), jnp.float32)
    with convolution.direct(True):
        forward = tracing.operations(jax.make_jaxpr(network.infer)(network.shapes, image))
    an_epoch = tracing.operations(trainer.trace()[0]) * trainer.steps_per_epoch
    an_epoch += _MONITOR_PASSES * config.monitor.size * forward

    attacks = [stage for suite in config.eval.suites for stage in suites.stages(suite)]
    survivors = _SURVIVING_SHARE * len(
        held_out.whole_split(config, data).labels[: config.eval.size]
    )
    passes = survivors * suites.passes(attacks, data.num_classes)
    return an_epoch * config.train.epochs, forward * passes


def guess_rate() -> float:
    """Operations a second, as a share of what a large matrix product reaches here."""
    side = 1024 if devices.on_cpu() else 4096
    matrix = jnp.ones((side, side), devices.training_precision(jax.local_devices()[0]))
    square = jax.jit(lambda x: x @ x)
    square(matrix).block_until_ready()
    began = time.perf_counter()
    square(matrix).block_until_ready()
    return _SHARE_OF_PEAK * jax.device_count() * 2 * side**3 / (time.perf_counter() - began)
