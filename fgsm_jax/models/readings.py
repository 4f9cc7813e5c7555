"""The ways to read one state dict: the choices of forward pass that leave its keys the same."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fgsm_jax.models import network
from fgsm_jax.models.architecture import ACTIVATIONS
from fgsm_jax.models.network import Classifier, Network


class Scaling(NamedTuple):
    """An input normalisation. With `per_image`, each image is standardised by itself."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    per_image: bool = False


NORMALIZATIONS = {
    "none": Scaling((0.0,), (1.0,)),
    "cifar10": Scaling((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar100": Scaling((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "imagenet": Scaling((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "mnist": Scaling((0.1307,), (0.3081,)),
    "per-image": Scaling((0.0,), (1.0,), per_image=True),
}
_UNNAMED = (
    Scaling((0.5,), (0.5,)),
    # Many CIFAR-10 scripts divide by the mean of each image's own deviation.
    Scaling((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
)
_SOFTPLUS_ALPHAS = (2.0, 1.0, 5.0, 10.0)
POOLS = (0, 3, 2)

MODEL_FIELDS = (
    *("activation", "softplus_alpha", "first_stride", "unstrided_stage"),
    *("stem_pool", "padding"),
)
"""The choices that are set as `--config.model.*`. The other two have flags of their own."""

Choices = Mapping[str, Any]


def of(model: Network) -> dict[str, Any]:
    fields = dataclasses.asdict(model.module.architecture)
    return {
        "normalization": Scaling(model.mean, model.std, fields["standardize"]),
        **{name: fields[name] for name in ("shortcut", *MODEL_FIELDS)},
    }


def applied(model: Network, choices: Choices) -> Network:
    fields = of(model) | dict(choices)
    mean, std, per_image = fields.pop("normalization")
    if fields["first_stride"] == 1:  # The same network must be the same reading.
        fields["unstrided_stage"] = 2
    architecture = dataclasses.replace(model.module.architecture, standardize=per_image, **fields)
    return dataclasses.replace(model, module=network.build(architecture), mean=mean, std=std)


def for_channels(scaling: Scaling, channels: int) -> Scaling | None:
    if len(scaling.mean) not in (1, channels):
        return None
    mean, std = (part * (channels // len(part)) for part in scaling[:2])
    return Scaling(mean, std, scaling.per_image)


def alternatives(model: Network, other_scalings: Sequence[Scaling]) -> dict[str, list[Choices]]:
    """Common answers to each question about the forward pass, the most usual first."""
    spec, channels = model.module.architecture, model.image_shape[-1]
    # Statistics cannot tell near neighbours apart, so only the likeliest of them is offered.
    names = ["none", "cifar100" if spec.num_classes == 100 else "cifar10", "imagenet", "mnist"]
    usual = (*(NORMALIZATIONS[name] for name in names[: 3 + (channels == 1)]), *_UNNAMED)
    scalings = [scaling for each in usual if (scaling := for_channels(each, channels))]
    for other in other_scalings:
        if not any(np.allclose(other[:2], each[:2], rtol=0.08, atol=0.01) for each in scalings):
            scalings.append(other)
    scalings.append(Scaling((0.0,) * channels, (1.0,) * channels, per_image=True))
    later_stages = [*range(2, len(spec.blocks) + 1), None] if len(spec.blocks) > 1 else [2]
    strides = [(1, 2), *itertools.product((2, 3), later_stages)]
    return {
        "normalization": [{"normalization": each} for each in scalings],
        "stem": [
            {"first_stride": stride, "unstrided_stage": stage, "stem_pool": pool}
            for pool in POOLS
            for stride, stage in strides
        ],
        "activation": [
            {"activation": name, "softplus_alpha": alpha}
            for name in ACTIVATIONS
            for alpha in (_SOFTPLUS_ALPHAS if name == "softplus" else [2.0])
        ],
        "shortcut": [{"shortcut": form} for form in ("activated", "raw") if spec.name != "resnet"],
        "padding": [{"padding": form} for form in ("symmetric", "same")],
    }


def flags(choices: Choices) -> str:
    """The command-line flags that state these choices."""
    return " ".join(
        f"--{'config.model.' * (name in MODEL_FIELDS)}{name}={_shown(value)}"
        for name, value in choices.items()
    )


def describe(classifier: Classifier) -> str:
    """Every assumption behind an imported classifier, and how far it has been checked."""
    reading, spec = classifier.origin.reading, classifier.network.module.architecture
    assert reading is not None
    is_idle = {
        "softplus_alpha": spec.activation != "softplus",
        "unstrided_stage": spec.first_stride == 1,
        "shortcut": spec.name == "resnet",
    }
    choices = ", ".join(
        f"{name} {'unknown' if name in reading.lacking else _shown(value)}"
        + " (stated)" * (name in reading.stated)
        for name, value in of(classifier.network).items()
        if not is_idle.get(name)
    )
    check = "This reading is unverified until images are scored."
    if reading.misfit is not None:
        verdict = "does not fit, and was accepted" if reading.accepted else "fits"
        check = (
            f"It {verdict}: the misfit to the batch-norm statistics is {reading.misfit:.2f}. "
            "No statistics cover the last activation and the pooling."
        )
    return f"{spec.name}, {choices}, global average pooling. Weights: {reading.weights}. {check}"


def _shown(value: Any) -> str:
    if not isinstance(value, Scaling):
        return str(value)
    for name, scaling in NORMALIZATIONS.items():
        known = for_channels(scaling, len(value.mean))
        if known and known.per_image == value.per_image and np.allclose(known[:2], value[:2]):
            return name
    return "/".join(",".join(f"{number:.4g}" for number in part) for part in value[:2])
