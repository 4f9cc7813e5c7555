"""An export's model card: a README.md that the Hugging Face Hub shows as the model's page."""

from collections.abc import Mapping
from typing import Any

from fgsm_jax import threat
from fgsm_jax.evaluation.report import describe_accuracy, markdown_table, markdown_text
from fgsm_jax.models.network import Classifier

Facts = Mapping[str, Any]
"""What a run knows of its weights, as `experiment.card_facts` gathers it."""

NAME = "README.md"

_TITLES = {
    "preact_resnet": "PreActResNet",
    "wide_resnet": "WideResNet",
    "resnet": "ResNet",
    "cvt": "Compact Vision Transformer",
}

_METADATA = """---
library_name: fgsm_jax
pipeline_tag: image-classification
tags: [adversarial-robustness]
---
"""

_USE = """## Use

In JAX the model takes `[batch, height, width, channels]`. `FOLDER` is this folder, or
`hf://OWNER/REPO` if it is on the Hugging Face Hub.

```python
import fgsm_jax

logits = fgsm_jax.load(FOLDER)(images)
```

In PyTorch it takes `[batch, channels, height, width]`, and needs only torch and safetensors. Run
this in the folder:

```python
from model import load

logits = load()(images)
```
"""


def text(classifier: Classifier, facts: Facts) -> str:
    sections = _summary(classifier), _accuracy(facts), _recipe(facts), _USE, _classes(classifier)
    return "\n".join([_METADATA, *sections])


def _summary(classifier: Classifier) -> str:
    network, spec = classifier.network, classifier.network.architecture
    assert spec is not None
    height, width, channels = network.image_shape
    warnings = classifier.origin.warnings().values()
    return (
        f"# {_TITLES[spec.name]} for {network.num_classes} classes\n\n"
        f"It has {classifier.num_parameters:,} parameters: width {spec.width}, blocks "
        f"{','.join(map(str, spec.blocks))}, a first stride of {spec.first_stride} and "
        f"{spec.activation} activations.\nIt takes {height}x{width}x{channels} images with pixels "
        "in [0, 1], and normalises them itself.\n"
        + "".join(f"\n**Warning:** {message}\n" for message in warnings)
    )


def _accuracy(facts: Facts) -> str:
    if not (evaluations := facts.get("evaluations")):
        return "## Accuracy\n\nNo evaluation came with these weights.\n"
    rows = [
        [
            f"{each['data']}, {each['images']}",
            f"{each['clean_accuracy']:.2%}",
            *_attacked(each),
        ]
        for each in evaluations
    ]
    notes = [
        f"Warning under {each['suite']}: {message}"
        for each in evaluations
        for message in each["warnings"]
    ]
    if any(each["suite"] == "race" for each in evaluations):
        notes.append("race is fgsm_jax's fast suite of attacks. It is not the standard AutoAttack.")
    return (
        "## Accuracy\n\nEach row was measured on these very weights.\n\n"
        + markdown_table(["images", "clean", "attack", "robust"], *rows)
        + "".join(f"\n{markdown_text(note)}\n" for note in dict.fromkeys(notes))
    )


def _attacked(evaluation: Facts) -> list[str]:
    if evaluation["suite"] == "clean":
        return ["none", "-"]
    return [
        f"{evaluation['suite']} at {threat.Threat(evaluation['norm'], evaluation['eps'])}",
        describe_accuracy(evaluation["robust_accuracy"], evaluation["count"]),
    ]


def _recipe(facts: Facts) -> str:
    if not (words := facts.get("command")):
        return "## Recipe\n\nNo recipe came with these weights.\n"
    pflop = facts.get("training_pflop")
    cost = f" and took {pflop:.3g} PFLOP" if pflop else ""
    if pretraining := facts.get("pretraining"):
        cost += f", {describe_pretraining(pretraining)}"
    # Indented, since no content can end such a block.
    command = " \\\n        ".join(" ".join(word.split()) for word in words)
    return (
        f"## Recipe\n\nThe weights are {markdown_text(facts['checkpoint'])}.\nThe run used "
        f"fgsm_jax {markdown_text(facts['version'])}{cost}:\n\n"
        f"    {command}\n"
        + "\n`...` stands for a file or a plug-in that is not shared.\n"
        * ("=..." in command)
    )


def describe_pretraining(pretraining: Mapping[str, Any]) -> str:
    """Returns a phrase to follow a fine-tuned run's training compute."""
    pflop, parent = pretraining["pflop"], "the model that it was fine-tuned from"
    if pretraining["is_complete"]:
        return f"including {pflop:.3g} PFLOP for {parent}"
    known = f"including {pflop:.3g} PFLOP of earlier runs but " * bool(pflop)
    return f"{known}excluding unknown compute for {parent}"


def _classes(classifier: Classifier) -> str:
    if not (names := classifier.origin.class_names):
        return "## Classes\n\nThe classes are numbered from 0, and their names are not known.\n"
    rows = ([str(label), name] for label, name in enumerate(names))
    return f"## Classes\n\n{markdown_table(['logit', 'class'], *rows)}"
