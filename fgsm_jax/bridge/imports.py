"""Reads the PyTorch checkpoints of common training scripts and of RobustBench."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from fgsm_jax.bridge import state_dicts, weights
from fgsm_jax.bridge.state_dicts import Tensors
from fgsm_jax.errors import InputError, unknown
from fgsm_jax.models import network, readings
from fgsm_jax.models.architecture import Architecture
from fgsm_jax.models.network import Classifier, Network
from fgsm_jax.models.origin import Origin, Reading
from fgsm_jax.models.readings import Scaling

_WRAPPERS = re.compile(r"^((module|model|_orig_mod|\d+)\.)+")
_HEAD = re.compile(r"(^|.*\.)(linear|fc|logits)\.weight$")
# TRADES's WideResNet holds a second first stage, which it never runs.
_UNUSED = re.compile(r"num_batches_tracked$|n_averaged$|^sub_block1\.")
_USE_CODE = (
    "For an architecture that is not built in, write a function that builds the model and loads "
    "the file, and evaluate MODULE:FUNCTION."
)
_RENAMINGS: dict[str, Any] = {
    r"^block(\d+)\.layer\.": r"layer\1.",
    r"\.(convShortcut|shortcut\.0|downsample\.0)\.": ".shortcut.",
    r"\.(shortcut|downsample)\.1\.": ".shortcut_bn.",
    r"^(bn1|batchnorm)\.": "bn.",
    r"^(fc|logits)\.": "linear.",
    r"^(normaliz\w*\.)?(new_)?(mu|mean)$": "mean",
    r"^(normaliz\w*\.)?(new_)?(sigma|std)$": "std",
    # DeepMind's layouts count stages, norms and most convolutions from 0.
    r"^(init_conv|conv_2d)\.": "conv1.",
    r"^layer(?:\.(\d)\.block|_(\d))\.": lambda match: f"layer{int(match[1] or match[2]) + 1}.",
    r"\.batchnorm_(\d)\.": lambda match: f".bn{int(match[1]) + 1}.",
    r"\.conv_(\d)\.": lambda match: f".conv{int(match[1]) + 1}.",
    r"\.conv_2d_(\d)\.": r".conv\1.",
}


def read(
    file: epath.Path, size: tuple[int, ...], which: str | None, stated: Mapping[str, Any]
) -> Classifier:
    """Reads one set of weights under the `stated` choices, and its layout's usual other ones."""
    found, description = _choose(file, which)
    names: dict[str, str] = {}
    for key in found:
        if not _UNUSED.search(_WRAPPERS.sub("", key)):
            names.setdefault(_our_name(key), key)
    tensors = {ours: found[theirs] for ours, theirs in names.items()}
    for key, rank in {"conv1.weight": 4, "layer1.0.conv1.weight": 4, "linear.weight": 2}.items():
        if np.ndim(tensors.get(key, 0)) != rank:
            raise InputError(
                f"{file} is not a (PreAct or Wide) ResNet: it has no usable {key}. {_USE_CODE}"
            )
    if "layer1.0.conv3.weight" in tensors and "layer1.0.shortcut_bn.weight" not in tensors:
        raise InputError(f"{file} has pre-activation bottleneck blocks. {_USE_CODE}")
    tensors.setdefault("linear.bias", np.zeros(len(tensors["linear.weight"]), np.float32))

    channels, stated = tensors["conv1.weight"].shape[1], dict(stated)
    if scaling := _scaling(tensors, stated.pop("normalization", None), channels):
        stated["normalization"] = scaling
    architecture, usual = _architecture(tensors, " ".join(names.values()))
    identity = Scaling((0.0,) * channels, (1.0,) * channels)
    model = Network(network.build(architecture), (*size, channels), *identity[:2], "unknown")
    if "normalization" in usual:
        usual["normalization"] = readings.for_channels(usual["normalization"], channels) or identity
    model = readings.applied(model, usual | stated)
    lacking = (name for name in ("normalization", "shortcut") if name not in usual | stated)
    reading = Reading(description, tuple(sorted(stated)), tuple(lacking))
    try:
        variables = weights.from_state_dict(model, _without_aliases(tensors, model), names)
    except InputError as error:
        raise InputError(f"{error} {_USE_CODE}") from error
    return Classifier(model, variables, Origin(reading=reading))


def _choose(file: epath.Path, which: str | None) -> tuple[Tensors, str]:
    """One set of weights, and words that say which it is."""
    sets = {}
    for container, all_tensors in state_dicts.read(file).items():
        # MadryLab's robustness library registers its network again under `attacker`.
        tensors = {key: x for key, x in all_tensors.items() if ".attacker." not in f".{key}"}
        # One dictionary can hold several networks, as `model.*` and `ema.*`.
        prefixes = [match[1] for key in tensors if (match := _HEAD.match(key))]
        prefixes = [p for p in prefixes if sum(key.startswith(p) for key in tensors) > 4] or [""]
        for prefix in prefixes:
            name = f"{container}.{prefix * (len(prefixes) > 1)}".strip(".") or "top"
            others = tuple(each for each in prefixes if not prefix.startswith(each))
            sets[name] = {
                key.removeprefix(prefix) if len(prefixes) > 1 or _is_named(prefix) else key: value
                for key, value in tensors.items()
                if not key.startswith(others)
            }
    sets = {name: each for name, each in sets.items() if any(map(_HEAD.match, each))} or sets
    if not sets:
        raise InputError(
            f"{file} holds no state dict. Save one with torch.save(model.state_dict(), ...)."
        )
    if which is not None and which not in sets:
        raise unknown("set of weights", which, sets)
    chosen = which or next(iter(sets))
    if len(sets) == 1:
        return sets[chosen], "the only set"
    rest = ", ".join(repr(name) for name in sets if name != chosen)
    return sets[chosen], f"{chosen!r}; the file also holds {rest}, which --weights chooses"


def _is_named(prefix: str) -> bool:
    return bool(_WRAPPERS.sub("", prefix))


def _without_aliases(tensors: Tensors, model: Network) -> Tensors:
    """A module that is registered twice repeats its tensors under other keys."""
    wanted = weights.keys(model)
    return {
        key: value
        for key, value in tensors.items()
        if key in wanted
        or not any(np.array_equal(value, tensors[other]) for other in wanted & tensors.keys())
    }


def _our_name(key: str) -> str:
    key = _WRAPPERS.sub("", key)
    for pattern, replacement in _RENAMINGS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _architecture(tensors: Tensors, file_keys: str) -> tuple[Architecture, dict[str, Any]]:
    """What the shapes show, and the choices that go with this layout of keys."""
    positions = {
        (int(match[1]), int(match[2]))
        for key in tensors
        if (match := re.match(r"layer(\d)\.(\d\d?)\.", key))
    }
    blocks = tuple(
        1 + max((block for at, block in positions if at == stage), default=0)
        for stage in range(1, max(positions)[0] + 1)
    )
    is_plain = any(".shortcut_bn." in key for key in tensors)
    is_wide = re.search(r"block\d+\.layer\.|init_conv\.", file_keys) is not None
    shortcuts = (value for key, value in tensors.items() if key.endswith(".shortcut.weight"))
    architecture = Architecture(
        name="wide_resnet" if is_wide else "resnet" if is_plain else "preact_resnet",
        num_classes=len(tensors["linear.weight"]),
        width=len(tensors["layer1.0.conv1.weight"]),
        blocks=blocks,
        last_norm=is_wide or any(key.startswith("bn.") for key in tensors),
        bottleneck="layer1.0.conv3.weight" in tensors,
        stem_size=tensors["conv1.weight"].shape[-1],
        shortcut_size=next((value.shape[-1] for value in shortcuts), 1),
    )
    usual: dict[str, Any] = (
        {} if architecture.name == "preact_resnet" else {"shortcut": "activated"}
    )
    if architecture.stem_size == 7:
        usual |= {"first_stride": 2, "stem_pool": 3, "unstrided_stage": None}
    if "batchnorm_0." in file_keys:
        data = "cifar100" if architecture.num_classes == 100 else "cifar10"
        usual = {
            "normalization": readings.NORMALIZATIONS[data],
            "activation": "silu",
            "padding": "same",
            "shortcut": "activated" if is_wide else "raw",
        }
    return architecture, usual


def _scaling(tensors: Tensors, stated: Any, channels: int) -> Scaling | None:
    """The stated normalisation, or the file's own, which is taken out of `tensors`."""
    if isinstance(stated, str):
        if stated not in readings.NORMALIZATIONS:
            raise unknown("normalization", stated, [*readings.NORMALIZATIONS, "MEAN/STD"])
        stated = readings.NORMALIZATIONS[stated]
    sources = [] if stated is None else [stated[:2] if isinstance(stated, Scaling) else stated]
    if {"mean", "std"} <= tensors.keys():
        sources.append([tensors.pop(name) for name in ("mean", "std")])
    if not sources:
        return None
    try:
        given = [
            np.array([np.broadcast_to(np.ravel(part), channels) for part in source], float)
            for source in sources
        ]
    except (ValueError, TypeError):
        given = [np.zeros(0)]
    if given[0].shape != (2, channels) or not (given[0][1] > 0).all():
        raise InputError(f"normalization needs a mean and a positive std for {channels} channels.")
    if not np.allclose(given[0], given[-1], atol=1e-4):
        raise InputError(
            f"The checkpoint holds its own, different normalization: {given[-1].tolist()}."
        )
    mean, std = map(tuple, given[0].tolist())
    return Scaling(mean, std, isinstance(stated, Scaling) and stated.per_image)
