"""Builds the data, network and trainer that a config describes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from fgsm_jax import devices, parts
from fgsm_jax.config import resolve
from fgsm_jax.data import dataset, extra, sources
from fgsm_jax.data.dataset import Dataset, Outline
from fgsm_jax.data.decoded import Resize
from fgsm_jax.errors import InputError, blaming
from fgsm_jax.experiment import binding
from fgsm_jax.models import network, plugins
from fgsm_jax.models.architecture import Architecture
from fgsm_jax.models.network import Network
from fgsm_jax.training import optimizers
from fgsm_jax.training.trainer import Trainer


def load_data(
    config: ConfigDict, data: Any = None, *, class_names: Sequence[str] | None = None
) -> Dataset:
    """The config's data set, or `data` if given, cut to `data.train_size`.

    Its `train` and `test` each unpack as `images, labels`.

    Args:
        class_names: A model's `origin.class_names`. If a folder has these classes, it numbers
            them in this order.
    """
    config = resolve.resolve(config)
    fields, whole = config.data, load_whole(config, data, class_names)
    cut = dataset.subset(whole, fields.train_size, fields.validation_size, fields.interleave)
    if fields.extra is None:
        return cut
    source = _call(config, "data.extra") if parts.is_plugin(fields.extra) else fields.extra
    return extra.added(cut, source, fields.dir, _get_resize(config))


def load_whole(
    config: ConfigDict,
    data: Any = None,
    class_order: Sequence[str] | None = None,
    needs_train: bool = True,
) -> Dataset:
    """The last two arguments are those of `sources.load`."""
    config = resolve.resolve(config)
    fields = config.data
    if data is None and not parts.is_plugin(fields.name):
        return sources.load(fields.name, fields.dir, _get_resize(config), class_order, needs_train)
    data = _call(config, "data.name") if data is None else data
    loaded = data if isinstance(data, Dataset) else dataset.from_arrays(data)
    if fields.image_size and loaded.test.images.shape[1:3] != (fields.image_size,) * 2:
        raise InputError("data.image_size resizes folders, TFDS sets and digits, not arrays.")
    return loaded


def _get_resize(config: ConfigDict) -> Resize:
    return Resize(config.data.image_size, config.data.crop_fraction, config.data.interpolation)


def settled(config: ConfigDict, suited: Mapping[str, bool]) -> ConfigDict:
    """A resolved config, with what suits the data in the `data` fields that were left open."""
    config = resolve.resolve(config)
    for name, value in suited.items():
        if config.data[name] is None:
            config.data[name] = value
    return config


def make_trainer(config: ConfigDict, data: Dataset, like: Network | None = None) -> Trainer:
    """The pure `init` and `step` of a config, for a training loop of your own.

    Args:
        config: From `compose`.
        data: From `load_data`.
        like: A network to fine-tune, which replaces the config's `model` fields.
    """
    devices.prepare()
    config = settled(config, data.suited)
    if config.model.init_from and like is None:
        raise InputError(
            "make_trainer does not load model.init_from. Pass like=classifier.network, and "
            "classifier.variables to trainer.init."
        )
    return build_trainer(
        config, data.outline, like or build_network(config, data), bool(data.extra)
    )


def get_architecture(network: Network) -> dict[str, Any]:
    """Returns the `model` fields of a network, without that prefix. A plug-in has none."""
    return dataclasses.asdict(network.architecture) if network.architecture else {}


def build_trainer(config: ConfigDict, data: Outline, network: Network, has_extra: bool) -> Trainer:
    """Builds a trainer from the shapes of the data alone."""
    config = resolve.resolve(config, get_architecture(network))
    train, count = config.train, data.num_examples
    if count < train.batch_size:
        raise InputError(
            f"There are {count} training images, fewer than one batch of {train.batch_size}. "
            "Lower train.batch_size, or raise data.train_size."
        )
    precision = train.precision
    if precision == "auto":
        precision = devices.training_precision(jax.local_devices()[0])
    method = binding.method(config)
    if has_extra and any(getattr(part, "per_example", False) for part in method.parts().values()):
        raise InputError("A part that keeps state for each example cannot be used with data.extra.")
    extra_rows = int(config.data.extra_share * train.batch_size) if has_extra else 0
    if has_extra and config.data.extra_share and not extra_rows:
        raise InputError(f"data.extra_share is under one image in a batch of {train.batch_size}.")
    optimizer, learning_rate = binding.optimizer(config, count)
    return Trainer(
        network=dataclasses.replace(network, precision=precision, norm_group=train.norm_group),
        method=method,
        optimizer=optimizers.clipped(optimizer, train.clip_norm),
        threat=resolve.threat(config),
        num_classes=data.num_classes,
        num_examples=count,
        batch_size=train.batch_size,
        epochs=train.epochs,
        learning_rate=learning_rate,
        extra_rows=extra_rows,
        average_steps=train.average_window * (count // train.batch_size) * train.epochs,
    )


def build_network(config: ConfigDict, data: Dataset) -> Network:
    normalization = data.normalization or dataset.measure_normalization(data.train.images)
    return build_network_for_outline(config, data.outline, *normalization)


def build_network_for_outline(
    config: ConfigDict, data: Outline, mean: tuple[float, ...], std: tuple[float, ...]
) -> Network:
    model, shape = config.model, data.image_shape
    if parts.is_plugin(model.name):
        module = plugins.module(binding.single(config, "model.name"), data.num_classes)
        built = Network(module, shape, mean, std)
        with blaming("The model", "It is called as module(images, train=...)."):
            classes = built.num_classes
        if classes != data.num_classes:
            raise InputError(f"The model gives {classes} logits, for {data.num_classes} classes.")
        return built
    if model.name == "cvt" and (shape[0] % model.first_stride or shape[1] % model.first_stride):
        raise InputError(
            f"Patches of model.first_stride={model.first_stride} pixels do not tile "
            f"{shape[0]}x{shape[1]} images."
        )
    fields = {name: value for name, value in model.items() if name != "init_from"}
    return Network(
        network.build(Architecture(num_classes=data.num_classes, **fields)), shape, mean, std
    )


def _call(config: ConfigDict, slot: str) -> Any:
    with blaming(f"The plug-in {parts.name_of(config.data[slot.partition('.')[2]])} in {slot}"):
        return binding.single(config, slot)()
