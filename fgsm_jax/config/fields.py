"""Every config field: its default, its kind and its meaning. The defaults are the paper's recipe.

The table holds the common fields. A part's own options come from its signature.
"""

from collections.abc import Mapping
from typing import Any

from fgsm_jax import kinds, parts, threat
from fgsm_jax.config import slots
from fgsm_jax.data.decoded import INTERPOLATIONS
from fgsm_jax.errors import InputError
from fgsm_jax.evaluation import suites
from fgsm_jax.kinds import (
    Kind,
    choice,
    number,
    one_of,
    optional,
    optional_switch,
    or_plugin,
    radius,
    several,
    switch,
    text,
    whole,
)
from fgsm_jax.models import architecture
from fgsm_jax.parts import Field
from fgsm_jax.training import schedules


def _suite(value: Any, name: str) -> str:
    suites.stages(text(value, name))
    return value


def _importable(built_in: Kind) -> Kind:
    """A config.json also names plug-ins that cannot be imported, such as lambdas."""

    def check(value: Any, name: str) -> Any:
        if isinstance(value, str) and ":" in value and not parts.is_plugin(value):
            raise InputError(
                f"{name}={value} cannot be imported. Name a plug-in as module:function."
            )
        return or_plugin(built_in)(value, name)

    return check


def _part(slot: str) -> Kind:
    return _importable(choice(*slots.BUILT_IN[slot]))


def _names(slot: str) -> str:
    return f"{', '.join(f'`{name}`' for name in slots.BUILT_IN[slot])} or a plug-in"


def augmentations(value: Any, name: str) -> Any:
    """None, true for crop and flip, false, or a list of parts."""
    if str(value).lower() in ("none", "true", "false", "1", "0"):
        return optional_switch(value, name)
    listed = several(_part("data.augment"))(value, name)
    return bool(listed) if listed in ((), ("crop_flip",)) else listed


_share, _seed = number(0, 1), whole(0, 2**32 - 1)

# fmt: off
_COMMON = {
    "norm": Field("linf", kinds.norm, "The norm of the threat model: `linf` or `l2`."),
    "eps": Field(threat.DEFAULT_EPS, radius, "The radius of the threat model, for pixels in [0, 1]. It may be written `0.03` or `8/255`. With `norm=l2` it must be given."),
    "seed": Field(0, _seed, "The seed of the initial weights, the data order and all training noise."),

    "data.name": Field("cifar10", or_plugin(text), "The data set: `cifar10`, `cifar100`, `digits`, `tfds:NAME`, a .npz file, a folder or a plug-in."),
    "data.dir": Field(None, optional(text), "Where downloads and decoded images are kept. None means the user's cache folder."),
    "data.train_size": Field(None, optional(whole(1)), "Train on the first N images. None means all of them."),
    "data.validation_size": Field(0, whole(0), "Hold out the last N training images, for the monitor and for `eval.split=validation`."),
    "data.interleave": Field(None, optional_switch, "Interleave the classes before the training set is cut. None does so if a cut would otherwise misrepresent them."),
    "data.augment": Field(None, augmentations, f"`true` for random crop and flip, `false`, or a list of {_names('data.augment')}. None means crop and flip, except for images with a handedness, such as digits."),
    "data.extra": Field(None, optional(or_plugin(text)), "Extra or generated training images: a .npz file, a folder of class folders, or a plug-in."),
    "data.extra_share": Field(0.7, number(0, 0.999), "The share of each batch that is drawn from `data.extra`."),
    "data.image_size": Field(None, optional(whole(5, 4096)), "Resize the images of a folder, a TFDS set or `digits` to a square of this side."),
    "data.crop_fraction": Field(None, optional(number(0.01, 1)), "With `data.image_size`, the fraction of the shorter side that the central crop keeps, as timm's `crop_pct`. None keeps all of it."),
    "data.interpolation": Field("bicubic", choice(*INTERPOLATIONS), "With `data.image_size`, the resampling filter: `bicubic`, `bilinear`, `nearest`, `lanczos`, `box` or `hamming`."),
    "data.stream": Field(None, optional_switch, "Read batches from the host as they are needed. None does so if the set does not fit on the device."),

    "model.name": Field("preact_resnet", _importable(choice(*architecture.NAMES)), "The network: `preact_resnet`, `wide_resnet`, `resnet`, `cvt` or a plug-in."),
    "model.width": Field(64, whole(1, 4096), "The number of channels in the first stage, which is 160 in WRN-34-10. In `cvt` it is the width of a token."),
    "model.blocks": Field((2, 2, 2, 2), several(whole(1, 100)), "The number of blocks in each stage: `5,5,5` in WRN-34-10, and `7` in CVT-7."),
    "model.bottleneck": Field(False, switch, "Whether a `resnet` has bottleneck blocks, as ResNet-50 does."),
    "model.stem_size": Field(3, one_of(3, 5, 7), "The side of the first convolution's kernel, which is 7 in ImageNet ResNets."),
    "model.stem_pool": Field(0, one_of(0, 2, 3), "The window of a max-pool of stride 2 after the first convolution: 2 or 3, or 0 for no pool."),
    "model.first_stride": Field(1, whole(1, 64), "The stride of the first convolution. In `cvt` it is the side of a patch."),
    "model.unstrided_stage": Field(2, optional(whole(2, 8)), "The stage that gives up its stride when the first convolution is strided. With None, every stage keeps its stride."),
    "model.padding": Field("symmetric", choice("symmetric", "same"), "How strided convolutions are padded: `symmetric` as in PyTorch, or `same` as in TensorFlow."),
    "model.activation": Field(None, optional(choice(*architecture.ACTIVATIONS)), "The activation: `relu`, `softplus`, `silu`, `elu` or `gelu`. None means `relu`, or `gelu` in `cvt`.", lambda config: "gelu" if config.model.name == "cvt" else "relu"),
    "model.softplus_alpha": Field(2.0, number(1e-3), "The sharpness of softplus (alpha in eq. 7). A smaller value is smoother."),
    "model.shortcut": Field("activated", choice("activated", "raw"), "Whether a pre-activation block's shortcut reads the block's `activated` or `raw` input."),
    "model.last_norm": Field(True, switch, "Whether a pre-activation network ends in a batch norm and an activation."),
    "model.head": Field("pooled", choice("pooled", "flat"), "What a residual network's last layer reads: the `pooled` mean of the last feature map, or the whole map laid `flat`, which keeps positions and fixes the image size."),
    "model.init_from": Field(None, optional(text), "Fine-tune a workdir, an export, or a timm ResNet as `hf://OWNER/REPO`. Its architecture is used, and another `model` field that contradicts it is refused."),

    "method.start": Field("clean", _part("method.start"), f"Where the attack begins: {_names('method.start')}."),
    "method.attack": Field("fgsm", _part("method.attack"), f"The training attack: {_names('method.attack')}."),
    "method.weights": Field("none", _part("method.weights"), f"How the weights are perturbed before the losses: {_names('method.weights')}."),
    "method.losses": Field((), several(_part("method.losses")), f"The terms added to the cross-entropy: a list of {_names('method.losses')}."),
    "method.cross_entropy_at": Field("adversarial", choice("adversarial", "clean", "nowhere"), "Which images the cross-entropy is taken on: `adversarial`, `clean` or `nowhere`."),
    "method.noise": Field(1.0, number(), "The radius of a random start, as a multiple of eps."),
    "method.fixed": Field(False, switch, "Give each image one noise pattern or mask for the whole run."),
    "method.train_on_masked": Field(True, switch, "With the `mask` start, train on the perturbed masked image. False adds the perturbation to the unmasked image, which gives far less robustness."),
    "method.step_ratio": Field(1.0, number(), "The attack's step size, as a multiple of eps."),
    "method.step_size": Field(None, optional(radius), "The attack's step size on the pixel scale. None means `step_ratio` times eps."),
    "method.steps": Field(10, whole(1, 1000), "The number of steps of the `pgd` and `trades` attacks."),
    "method.project": Field(True, switch, "Whether the `fgsm` attack is projected back to within eps of the image."),
    "method.clip": Field(True, switch, "Whether the `uniform` start and the `fgsm` attack are clipped to [0, 1]."),
    "method.attack_mode": Field("train", choice("train", "eval"), "The mode of batch norm and dropout during the `fgsm` and `pgd` attacks: `train` or `eval`."),
    "method.all_passes_move_statistics": Field(False, switch, "Let a one-step attack's pass update the running statistics too, as it does in PyTorch."),
    "method.label_smoothing": Field(0.0, _share, "The share of each target that is moved off the true class."),
    "method.smoothing_form": Field("all", choice("all", "others", "random"), "Where that share goes: evenly to `all` classes, evenly to the `others`, or to the others at `random`."),

    "train.epochs": Field(110, whole(1, 100_000), "The number of passes over the training set."),
    "train.batch_size": Field(128, whole(1), "The batch size over all devices, whose number must divide it."),
    "train.norm_group": Field(None, optional(whole(1)), "Give each group of this many examples its own batch-norm statistics. A group that fits on one device needs no communication. None means the whole batch."),
    "train.optimizer": Field("sgd", _part("train.optimizer"), f"The optimiser: {_names('train.optimizer')}, such as `optax:lion`."),
    "train.learning_rate": Field(0.1, number(), "The highest learning rate of the schedule."),
    "train.schedule": Field("step", choice(*schedules.NAMES), "The schedule: `step`, `constant`, `cyclic` (linear up and down), `one_cycle`, or `cosine` (after a linear warm-up)."),
    "train.milestones": Field((100 / 110, 105 / 110), several(_share), "The fractions of the run at which the `step` schedule divides the rate by 10."),
    "train.peak": Field(0.5, _share, "The fraction of the run at which a rising learning rate peaks."),
    "train.momentum": Field(0.9, number(0, 0.9999), "SGD's momentum, or AdamW's first beta."),
    "train.momentum_dip": Field(0.0, _share, "How far the momentum falls while the learning rate rises to its peak."),
    "train.weight_decay": Field(5e-4, number(), "The weight decay. SGD adds it to every gradient before momentum, and AdamW decouples it."),
    "train.clip_norm": Field(None, optional(number(1e-12)), "Scale the gradient down to at most this global L2 norm. None means no clipping."),
    "train.average_window": Field(0.0, _share, "Evaluate a running average of the weights, over this share of the run."),
    "train.precision": Field("auto", choice("auto", "float32", "bfloat16"), "The precision of training passes. `auto` means bfloat16 on TPUs and on GPUs of compute capability 8 or more."),
    "train.checkpoint_seconds": Field(60.0, number(), "The least time between two checkpoints."),

    "monitor.size": Field(256, whole(0), "How many training or validation images are attacked after each epoch. 0 turns the monitor off."),
    "monitor.stop_on_collapse": Field(False, switch, "End the run when catastrophic overfitting is detected."),

    "eval.suites": Field(("pgd-50-10", "autoattack"), several(_suite), "The attacks of the final evaluation: any of `fgsm`, `pgd-STEPS-RESTARTS`, `cw`, `apgd`, `race`, `autoattack` and `rand`, or none."),
    "eval.size": Field(None, optional(whole(1)), "Evaluate on the first N images. None means all of them."),
    "eval.split": Field("test", choice("test", "validation"), "Which images are evaluated: `test` or `validation`."),
    "eval.checkpoint": Field("last", choice("last", "best"), "Which weights are evaluated: the `last`, as in the paper, or the monitor's `best`."),
    "eval.seed": Field(0, _seed, "The seed of the attacks' random starts."),
    "eval.batch_size": Field(None, optional(whole(1)), "The most images in one pass of a host. None chooses a size that suits the devices."),
    "eval.allow_masked_gradients": Field(False, switch, "Score a model that is refused by default, such as one whose input gradient is zero everywhere. The report records this."),
    "eval.save_images": Field(False, switch, "Keep the adversarial images, and a picture of a few of them."),
}
# fmt: on

OPTIONS = slots.built_in_options()
_SECTIONS = list(dict.fromkeys(name.rpartition(".")[0] for name in _COMMON))
FIELDS = dict(
    sorted(
        (_COMMON | OPTIONS).items(), key=lambda item: _SECTIONS.index(item[0].rpartition(".")[0])
    )
)
"""The fields that every config has."""


def find_unused_options(values: Mapping[str, Any]) -> set[str]:
    """The fields of the built-in parts that a config does not use."""
    used = set()
    for use in slots.uses(values):
        if not use.is_plugin:
            used |= {field for field, _ in use.options().values()}
            used |= set(map(use.field, parts.shared(use.part)))
    return OPTIONS.keys() - used


def of_plugins(values: Mapping[str, Any]) -> dict[str, Field]:
    """The further fields that a config's plug-ins bring."""
    own = [pair for use in slots.uses(values) if use.is_plugin for pair in use.options().values()]
    # Functions of one name that disagree on a default, such as two closures, each keep their own.
    disputed = {a for a, one in own for b, other in own if a == b and one.default != other.default}
    return {field: option for field, option in own if field not in {*FIELDS, *disputed}}
