"""Reads the config.json of a timm repository. Each of its fields is used or refused."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fgsm_jax.data.decoded import INTERPOLATIONS
from fgsm_jax.errors import InputError
from fgsm_jax.models.readings import NORMALIZATIONS

_PLAIN_RESNET = r"resnet(18|34|50|101|152)"
_USED_FIELDS = {
    *("architecture", "input_size", "mean", "std", "crop_pct", "interpolation"),
    *("label_names", "labels", "model_args", "pretrained_cfg"),
}
_SUPPORTED_VALUES = {
    "global_pool": "avg",
    "act_layer": "relu",
    "output_stride": 32,
    "crop_mode": "center",
    "label_offset": 0,
}
# The weights' shapes decide these, or they concern only training, or they are metadata.
_IRRELEVANT_FIELDS = {
    *("num_classes", "num_features", "in_chans", "pool_size", "first_conv", "classifier"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
    *("fixed_input_size", "min_input_size", "test_input_size", "test_crop_pct"),
    *("tag", "tags", "custom_load", "url", "file", "hf_hub_id", "hf_hub_filename", "source"),
    *("license", "description", "notes", "label_descriptions"),
    *("origin_url", "paper_name", "paper_ids"),
}


class TimmConfig(NamedTuple):
    image_size: int
    normalization: tuple[Any, Any]
    crop_fraction: float
    interpolation: str
    class_names: tuple[str, ...]


def parse(address: str, config: Mapping[str, Any]) -> TimmConfig:
    """Reads a nested or flat config. Missing fields take the defaults of timm's ResNets."""
    if not re.fullmatch(_PLAIN_RESNET, kind := str(config.get("architecture", "not stated"))):
        raise InputError(
            f"{address} is neither an export nor one of timm's plain ResNets, such as "
            f"hf://timm/resnet18.a1_in1k: its architecture is {kind}."
        )

    def refuse_field(name: str, value: Any) -> InputError:
        return InputError(
            f"The config of {address} has {name}={value!r}, which is not supported. Write a "
            "function that builds the model with timm, and evaluate MODULE:FUNCTION."
        )

    fields: dict[str, Any] = {}
    for section in (config.get("pretrained_cfg"), config, config.get("model_args")):
        for name, value in (section or {}).items():
            is_known = name in _USED_FIELDS or name in _IRRELEVANT_FIELDS
            if value is not None and not is_known and value != _SUPPORTED_VALUES.get(name):
                raise refuse_field(name, value)
            fields |= {} if value is None else {name: value}

    _, height, width = input_size = fields.get("input_size", (3, 224, 224))
    crop_fraction = fields.get("crop_pct", 0.875)
    interpolation = fields.get("interpolation", "bilinear")
    class_names = fields.get("label_names", fields.get("labels", []))
    if height != width:
        raise refuse_field("input_size", input_size)
    if not 0 < crop_fraction <= 1:
        raise refuse_field("crop_pct", crop_fraction)
    if interpolation not in INTERPOLATIONS:
        raise refuse_field("interpolation", interpolation)
    if not isinstance(class_names, list):
        raise refuse_field("label_names", class_names)
    default = NORMALIZATIONS["imagenet"]
    normalization = fields.get("mean", default.mean), fields.get("std", default.std)
    return TimmConfig(
        height, normalization, crop_fraction, interpolation, tuple(map(str, class_names))
    )
