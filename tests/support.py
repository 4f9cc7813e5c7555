"""Small models, data and commands that many tests use."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fgsm_jax
from fgsm_jax import devices
from fgsm_jax.models import BatchNorm, Conv
from fgsm_jax.training.trainer import STATE_SPECS

ROOT = pathlib.Path(__file__).parent.parent
EPS = 8 / 255

TINY = {
    "model.width": 8,
    "model.blocks": "1",
    "data.train_size": 128,
    "train.batch_size": 32,
    "train.epochs": 2,
    "monitor.size": 32,
    "eval.size": 32,
    "eval.suites": "",
}
TINY_FLAGS = [f"--config.{name}={value}" for name, value in TINY.items()]


def tiny(changes=None, presets=("digits",)):
    return fgsm_jax.override(fgsm_jax.compose(*presets), TINY | (changes or {}))


def random_data(count=32, shape=(8, 8, 3), classes=4, seed=0):
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (2 * count, *shape), np.uint8)
    labels = np.arange(2 * count) % classes
    return images[:count], labels[:count], images[count:], labels[count:]


class Small(nn.Module):
    """A smooth network with batch norm, which compiles quickly."""

    num_classes: int

    def setup(self):
        self.conv = Conv(4, stride=2)

    def first_layer(self, images):
        return self.conv(images)

    @nn.compact
    def __call__(self, images, train):
        x = jnp.tanh(BatchNorm(name="bn")(self.first_layer(images), train))
        return nn.Dense(self.num_classes, param_dtype=float, name="out")(x.reshape(len(x), -1))


def setup(*presets, changes=None, data=None):
    """A trainer of `Small`, its first state, and a batch of all 8 training images."""
    fields = {"model.name": Small, "train.batch_size": 8, "train.epochs": 10, "data.augment": False}
    config = fgsm_jax.override(fgsm_jax.compose(*presets), fields | (changes or {}))
    dataset = fgsm_jax.load_data(config, data or random_data(8))
    trainer = fgsm_jax.make_trainer(config, dataset)
    images, labels = dataset.train
    batch = fgsm_jax.Batch(images, labels, np.arange(len(labels), dtype=np.int32))
    return trainer, jax.jit(trainer.init)(0), batch


def some_devices(count):
    """Accelerators if there are that many, and otherwise CPU devices."""
    return (jax.devices() if jax.device_count() >= count else jax.devices("cpu"))[:count]


def mapped(function, count=1, out_specs=devices.WHOLE):
    """`function(state, batch)` on `count` devices."""
    mesh = devices.mesh_of(some_devices(count))
    specs = {"in_specs": (STATE_SPECS, devices.SPLIT), "out_specs": out_specs}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))


def stepper(trainer, count=1):
    return mapped(trainer.step, count, (STATE_SPECS, devices.WHOLE))


def keeps_gradient():
    """An optimiser whose state is the last gradient, and which leaves the weights alone."""
    return optax.GradientTransformation(
        lambda params: params, lambda grads, *_: (jax.tree.map(lambda g: 0 * g, grads), grads)
    )


def images_of(trainer, count=1):
    """A function of the state and batch that gives the clean, start and adversarial images."""

    def run(state, batch):
        step = trainer.open_step(state, batch)
        trainer.method.run(step, {**state.shared, **state.per_example})
        return step.clean, step.start, step.adversarial

    return mapped(run, count, devices.SPLIT)


def linear_problem(count=24, classes=2, seed=0, scale=1.0):
    """A linear model, images far from 0 and 1, its own labels, and each image's robust radius."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(classes, 6 * 6 * 3)).astype(np.float32)
    images = rng.uniform(0.2, 0.8, (count, 6, 6, 3)).astype(np.float32)
    logits = (images.reshape(count, -1) - 0.5) @ weights.T
    labels = logits.argmax(1)
    margins = logits.max(1, keepdims=True) - logits
    norms = np.abs(weights[labels][:, None] - weights).sum(2)
    radii = np.where(norms > 0, margins / np.maximum(norms, 1e-9), np.inf).min(1)

    def model(x):
        return scale * ((x.reshape(len(x), -1) - 0.5) @ weights.T)

    return model, images, labels, radii


def start_command(*words, cwd=None, devices=1, **options):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "fgsm_jax.main", *map(str, words)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=environment, **streams, **options)


def command(*words, **options):
    """The exit status and output of the command line, in a process of its own."""
    process = start_command(*words, **options)
    output, _ = process.communicate(timeout=600)
    return process.returncode, output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(process, cue):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if line.startswith(cue):
            return
    raise AssertionError("".join(lines))


def digits_arrays(seed=None):
    """The digits as a user's own arrays; with a seed, another version of them."""
    data = fgsm_jax.load_data(fgsm_jax.compose("digits"))
    rows = np.arange(400) if seed is None else np.random.default_rng(seed).permutation(1400)[:400]
    arrays = (*data.train.part(rows), *data.test)
    return dict(zip(("x_train", "y_train", "x_test", "y_test"), arrays, strict=True))


def read_json(path):
    return json.loads(pathlib.Path(path).read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in pathlib.Path(folder).rglob("*") if path.is_file()}
