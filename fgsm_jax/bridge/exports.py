"""An exported model: safetensors weights, a JSON description, PyTorch code and a model card."""

import dataclasses
import importlib.resources
from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.numpy
from etils import epath

from fgsm_jax import console, files
from fgsm_jax.bridge import cards, state_dicts, weights
from fgsm_jax.errors import InputError
from fgsm_jax.models import description, readings
from fgsm_jax.models.architecture import CVT_HEADS
from fgsm_jax.models.network import Classifier
from fgsm_jax.models.origin import Origin, Reading

WEIGHTS, DESCRIPTION, CODE = "model.safetensors", "model.json", "model.py"
PREPROCESSING = ("data.image_size", "data.crop_fraction", "data.interpolation")
PUBLIC_SETTINGS = ("norm", "eps", *PREPROCESSING)


class Export(NamedTuple):
    """`settings` are its threat model, data set and preprocessing, where known."""

    classifier: Classifier
    settings: Mapping[str, Any]
    facts: cards.Facts


def holds_export(folder: epath.Path) -> bool:
    return (folder / DESCRIPTION).exists()


def describe(classifier: Classifier) -> dict[str, Any]:
    architecture = classifier.network.architecture
    if architecture is None:
        raise InputError("A plug-in model has no PyTorch twin, so it cannot be exported.")
    layout = {
        "stem_width": architecture.stem_width,
        "stages": architecture.stages(),
        "features": classifier.network.shapes["params"]["linear"]["kernel"].shape[0],
    }
    return {
        "format_version": files.FORMAT_VERSION,
        **description.describe(classifier.network),
        "layout": {"heads": CVT_HEADS} if architecture.name == "cvt" else layout,
    }


def write(
    classifier: Classifier, folder: epath.Path, settings: Mapping[str, Any], facts: cards.Facts
) -> None:
    """Never replaces another model, or a README.md that someone has written or edited."""
    classifier.check_reading()
    origin = dataclasses.asdict(classifier.origin)
    record = {**describe(classifier), "settings": dict(settings), "origin": origin, "card": facts}
    tensors = safetensors.numpy.save(weights.to_state_dict(classifier.variables))
    code = importlib.resources.files(__package__).joinpath("torch_model.py").read_bytes()
    contents = {WEIGHTS: tensors, CODE: code, DESCRIPTION: files.json_text(record).encode()}
    if folder.is_file() or (folder / "config.json").exists():
        raise InputError(f"{folder} is a file or a workdir. Export into a folder of its own.")
    cards_so_far = [cards.text(classifier, facts)]
    if there := _same_model(folder, classifier):
        # A run may have been evaluated further since. Without facts, the earlier ones stand.
        contents = {DESCRIPTION: contents[DESCRIPTION]} if facts else {}
        earlier = cards.text(there.classifier, there.facts)
        cards_so_far = [earlier, *cards_so_far] if facts else [earlier]
    else:
        _check_vacant(folder, contents)
    _write_card(folder / cards.NAME, cards_so_far)
    for name, content in contents.items():
        files.write(folder / name, content)


def _check_vacant(folder: epath.Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            raise InputError(f"{folder} already holds another {name}. Choose another folder.")


def _write_card(place: epath.Path, cards_so_far: list[str]) -> None:
    """Writes the last of the cards, unless the file there is none of them."""
    own = [each.encode() for each in cards_so_far]
    if place.exists() and place.read_bytes() not in own:
        console.say(f"{place} is your own, so no model card is written in its place.")
    else:
        files.write(place, own[-1])


def _same_model(folder: epath.Path, classifier: Classifier) -> Export | None:
    if not all((folder / name).exists() for name in (DESCRIPTION, WEIGHTS, CODE)):
        return None
    there = read(folder)
    is_same = there.classifier.network == classifier.network
    return there if is_same and there.classifier.digest() == classifier.digest() else None


def read(folder: epath.Path) -> Export:
    record = files.read_versioned(folder / DESCRIPTION)
    try:
        network = description.rebuild(record)
        tensors = state_dicts.read_safetensors(folder / WEIGHTS)
        origin = Origin.from_json(record.get("origin", {}))
    except (KeyError, TypeError, OSError) as error:
        raise InputError(f"The export {folder} is damaged: {error!r}.") from error
    if record["format_version"] == 1 and network.precision == "unknown":
        # Format 1 marked an imported checkpoint only so, and never verified it.
        origin = Origin(reading=Reading(stated=tuple(sorted(readings.of(network)))))
    stored = record.get("settings", {})
    settings = {name: stored[name] for name in PUBLIC_SETTINGS if name in stored}
    # A shared file may name a data set, but never a function to call.
    if str(stored.get("data.name", ":")).isalnum():
        settings["data.name"] = stored["data.name"]
    classifier = Classifier(network, weights.from_state_dict(network, tensors), origin)
    return Export(classifier, settings, record.get("card", {}))
