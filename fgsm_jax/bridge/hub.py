"""Models on the Hugging Face Hub: our exports, and timm's pretrained ImageNet ResNets."""

import huggingface_hub
from etils import epath

from fgsm_jax import files
from fgsm_jax.bridge import exports, imports, timm_config
from fgsm_jax.errors import InputError
from fgsm_jax.models.network import Classifier
from fgsm_jax.models.origin import Origin

_TIMM_CONFIG = "config.json"
_TIMM_PICKLE = "pytorch_model.bin"


def read(address: str) -> exports.Export:
    """The model at `hf://OWNER/REPO[@REVISION]`. No code of the repository is fetched or run."""
    repository, _, revision = address.partition("://")[2].strip("/").partition("@")

    def download(names: list[str], at: str | None) -> epath.Path:
        try:
            found = huggingface_hub.snapshot_download(repository, revision=at, allow_patterns=names)
        except Exception as error:  # The client has many kinds of failure.
            message = " ".join(str(error).split())
            raise InputError(f"Cannot download {address}: {message}") from error
        return files.absolute(found)

    # The weights come second, since those of an unusable model may be very large.
    folder = download([exports.DESCRIPTION, _TIMM_CONFIG], revision or None)
    if exports.holds_export(folder):
        return exports.read(download([exports.WEIGHTS], folder.name))
    config_file = folder / _TIMM_CONFIG
    config = timm_config.parse(
        address, files.read_json(config_file) if config_file.exists() else {}
    )
    for name in (exports.WEIGHTS, _TIMM_PICKLE):
        if (weights_file := download([name], folder.name) / name).exists():
            break
    else:
        raise InputError(f"{address} has neither {exports.WEIGHTS} nor {_TIMM_PICKLE}.")
    size, stated = (config.image_size,) * 2, {"normalization": config.normalization}
    imported = imports.read(weights_file, size, None, stated)
    logit_count = imported.network.num_classes
    if config.class_names and len(config.class_names) != logit_count:
        raise InputError(
            f"{address} has {len(config.class_names)} label_names for {logit_count} logits."
        )
    # The repository names its architecture, so nothing about the forward pass is a guess.
    origin = Origin(class_names=config.class_names)
    preprocessing = config.image_size, config.crop_fraction, config.interpolation
    settings = dict(zip(exports.PREPROCESSING, preprocessing, strict=True))
    return exports.Export(Classifier(imported.network, imported.variables, origin), settings, {})
