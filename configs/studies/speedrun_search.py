"""The search for the most robust model that 0.05 PFLOP of training can buy.

Each row changes one thing. It is judged by `race` on held-out training images, never on the test
set. A method with dearer steps gets fewer epochs.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import Step
from fgsm_jax.data import augment
from fgsm_jax.models import layers
from fgsm_jax.studies import Row, Study, cross

SETTING = {
    "data.validation_size": 2000,
    "model.width": 48,
    "model.blocks": (1, 1, 1),
    "model.unstrided_stage": None,
    "train.epochs": 4,
    "train.muon_rate": 0.04,
    "monitor.size": 0,
    "eval.split": "validation",
    "eval.suites": "race",
}
REPEATED = ("SiLU", "Flat head")


def sharpened(step: Step, *, sharpness: float = 4.0) -> jax.Array:
    """FGSM on scaled logits, which aims it at the nearest wrong class."""

    def margin(logits: jax.Array) -> jax.Array:
        rival = jax.nn.logsumexp(sharpness * logits, axis=1, where=step.targets == 0) / sharpness
        return rival - (step.targets * logits).sum(axis=1)

    gradient = step.gradient(step.start, margin)
    return step.threat.ascend(step.start, gradient, step.eps, around=step.clean)


def bounded(step: Step, *, power: float = 0.7) -> jax.Array:
    """The generalised cross-entropy (Zhang and Sabuncu, 2018), which gives up hopeless examples."""
    return -jnp.expm1(-power * step.cross_entropy(step.logits(step.adversarial))) / power


def taught(step: Step, *, share: float = 0.6) -> jax.Array:
    """The cross-entropy with a share of the clean prediction, which the attack made, as target."""
    clean = jax.nn.softmax(jax.lax.stop_gradient(step.logits(step.start)))
    targets = (1 - share) * step.targets + share * clean
    return -(targets * jax.nn.log_softmax(step.logits(step.adversarial))).sum(axis=1)


def _progress(step: Step) -> jax.Array:
    return step.clock.step / (step.clock.steps_per_epoch * step.clock.epochs)


def _stepped(step: Step, size: jax.Array) -> jax.Array:
    return step.threat.ascend(step.start, step.input_gradient(step.start), size, around=step.clean)


def ramped(step: Step, *, share: float = 0.5) -> jax.Array:
    """FGSM with a step that grows from 0 to eps over a share of the run."""
    return _stepped(step, step.eps * jnp.minimum(_progress(step) / share, 1))


def delayed(step: Step, *, share: float = 0.4) -> jax.Array:
    """No attack for a share of the run. Its pass is still made, and so it is still counted."""
    return _stepped(step, step.eps * (_progress(step) >= share))


def skipping(step: Step, *, share: float = 0.25) -> jax.Array:
    """The cross-entropy without the examples that the attack's pass found easiest."""
    order = jnp.argsort(jax.lax.stop_gradient(step.cross_entropy(step.logits(step.start))))
    kept = order[round(share * len(order)) :]
    log_probabilities = jax.nn.log_softmax(step.logits(step.adversarial[kept]))
    return -(step.targets[kept] * log_probabilities).sum(axis=1).mean()


def shift_flip(step: Step, *, pixels: int = 4, alternate: bool = False) -> jax.Array:
    """Crop and flip with a chosen reach. `alternate` mirrors an image in every other epoch."""

    def shifted(size: int) -> jax.Array:
        offset = (step.uniform((1,)) * (2 * pixels + 1)).astype(jnp.int32) - pixels
        return size - 1 - jnp.abs(size - 1 - jnp.abs(jnp.arange(size) + offset))

    rows, columns = map(shifted, step.clean.shape[1:3])
    flips = (step.uniform((1,), fixed=alternate) < 0.5) ^ (step.clock.epoch % 2 == 1)
    return augment.Augmentation(rows, jnp.where(flips, columns[:, ::-1], columns)).apply(step.clean)


def coarse_at_first(step: Step, *, share: float = 0.5) -> jax.Array:
    """Half the resolution for a share of the run, in images of full size and at full cost."""
    coarse = nn.avg_pool(step.clean, (2, 2), (2, 2)).repeat(2, axis=1).repeat(2, axis=2)
    return jnp.where(_progress(step) < share, coarse, step.clean)


def _identity_first(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    copies = np.zeros(shape, np.float32)
    copies[1, 1] = np.eye(*shape[2:])
    return jnp.where(np.arange(shape[3]) < shape[2], copies, layers.fan_in_uniform(key, shape))


class Variant(nn.Module):
    """A PreActResNet with a strided stem and SiLU, and one `change` that the built-in one lacks."""

    num_classes: int
    widths: tuple[int, ...]
    change: str

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        act = jax.nn.silu
        init = _identity_first if self.change == "identity" else layers.fan_in_uniform
        x = layers.Conv(self.widths[0], stride=2)(images)
        for stage, width in enumerate(self.widths):
            stride = 2 if stage else 1
            y = layers.BatchNorm()(x, train, act)
            if stage and self.change == "pooling":
                x = layers.Conv(width, 1)(nn.avg_pool(y, (2, 2), (2, 2)))
            elif stage:
                x = layers.Conv(width, 1, stride)(y)
            y = layers.Conv(width, 3, stride, kernel_init=init)(y)
            y = layers.Conv(width, kernel_init=init)(layers.BatchNorm()(y, train, act))
            x += y
        x = layers.widened(layers.BatchNorm()(x, train, act))
        return nn.Dense(self.num_classes, kernel_init=layers.fan_in_uniform)(x.mean(axis=(1, 2)))


def variant(
    num_classes: int, *, widths: tuple[int, ...] = (48, 96, 192), change: str = ""
) -> nn.Module:
    return Variant(num_classes, widths, change)


def _loss(part: object) -> dict[str, object]:
    return {"method.losses": (part,), "method.cross_entropy_at": "nowhere"}


def _variant(change: str) -> dict[str, object]:
    return {"model.name": variant, "model.variant_change": change}


def _rows(base: str, changes: dict[str, dict[str, object]]) -> list[Row]:
    return [
        row
        for label, fields in changes.items()
        for row in cross(
            {label: base}, fields=SETTING | fields, seeds=(0, 1) if label in REPEATED else None
        )
    ]


def get_study() -> Study:
    paired = {"train.epochs": 3}
    on_softplus = {
        "Base": {},
        "Sharpened attack": {"method.attack": sharpened},
        "Bounded loss": _loss(bounded),
        "Clean prediction as target": _loss(taught),
        "TRADES loss": paired | {"method.losses": "trades", "method.cross_entropy_at": "clean"},
    }
    on_silu = {
        "SiLU": {},
        "Flat head": {"model.head": "flat"},
        "Ramp on eps": {"method.attack": ramped},
        "Shifts of 1 pixel": {"data.augment": (shift_flip,), "data.shift_flip_pixels": 1},
        "Easiest quarter skipped": _loss(skipping) | {"train.epochs": 5},
        "Label smoothing": {"method.label_smoothing": 0.3},
        "Identity initialisation": _variant("identity"),
        "Pooled shortcut": _variant("pooling"),
        "Weight averaging": {"train.average_window": 0.05},
        "Long step": {"method.step_ratio": 1.15, "method.project": False},
        "No attack at first": {"method.attack": delayed, "train.epochs": 5},
        "Low resolution at first": {
            "data.augment": ("crop_flip", coarse_at_first),
            "train.epochs": 6,
        },
        "Batch 256": {"train.batch_size": 256},
        "Alternating flips": {"data.augment": (shift_flip,), "data.shift_flip_alternate": True},
        "Maps of 8 and 4": {
            "model.width": 112,
            "model.blocks": (1, 1),
            "model.first_stride": 4,
            "model.stem_size": 7,
        },
    }
    silu = {"model.activation": "silu"}
    rows = [
        *_rows("str2+smooth+muon", on_softplus),
        *_rows("str2+muon", {label: silu | fields for label, fields in on_silu.items()}),
        *_rows("str2+short", {"SGD in place of Muon": silu}),
        *_rows("str2+muon+pgi", {"PGI": silu | paired}),
        *_rows("str2+muon+liet", {"LIET": silu | paired}),
        *_rows("str2+muon+nuat", {"NuAT": silu | paired}),
    ]
    return Study("The speedrun's search at 0.05 PFLOP", rows, seeds=(0,))
