"""The speedrun's recipe on a quarter of the data, at about 0.2 PFLOP a run.

It keeps the full run's 24 epochs, so that it overfits as the full run does. Each row changes one
ingredient, and is scored by `race` on 5,000 held-out training images, never on the test set.
"""

import pathlib

import jax
import jax.numpy as jnp

import fgsm_jax
from fgsm_jax import Stateful, Step
from fgsm_jax.studies import Study, cross

PROXY_FIELDS = {
    "data.train_size": 12_000,
    "data.validation_size": 5000,
    "model.width": 48,
    "train.batch_size": 128,
    "monitor.size": 0,
    "eval.split": "validation",
}


def rising_step(step: Step, *, first_ratio: float = 0.5, last_ratio: float = 1.5) -> jax.Array:
    """FGSM with a step size that rises linearly from `first_ratio` to `last_ratio` times eps."""
    progress = step.clock.step / (step.clock.steps_per_epoch * step.clock.epochs)
    step_size = step.eps * (first_ratio + (last_ratio - first_ratio) * progress)
    return step.threat.ascend(step.start, step.input_gradient(step.start), step_size, around=None)


def compute_soft_target_loss(step: Step, soft_targets: jax.Array, fraction: float) -> jax.Array:
    targets = (1 - fraction) * step.targets + fraction * soft_targets
    return -(targets * jax.nn.log_softmax(step.logits(step.adversarial))).sum(axis=1)


def predict_clean(step: Step, temperature: float) -> jax.Array:
    """The probabilities of the attack's forward pass, which cost no further pass."""
    return jax.nn.softmax(jax.lax.stop_gradient(step.logits(step.start)) / temperature)


def self_distillation(step: Step, *, fraction: float = 0.6, temperature: float = 1.5) -> jax.Array:
    """Cross-entropy against a mixture of the label and the clean prediction."""
    return compute_soft_target_loss(step, predict_clean(step, temperature), fraction)


def init_average_prediction(image_shape: tuple[int, ...], num_classes: int) -> jax.Array:
    return jnp.full(num_classes, 1 / num_classes)


def temporal_ensembling(
    step: Step, average: jax.Array, *, fraction: float = 0.6, decay: float = 0.8
) -> tuple[jax.Array, jax.Array]:
    """Cross-entropy against a mixture of the label and the example's averaged clean predictions."""
    average = decay * average + (1 - decay) * predict_clean(step, 1.0)
    return compute_soft_target_loss(step, average, fraction), average


def logit_pairing(step: Step, *, weight: float = 1.0) -> jax.Array:
    """The variance of the logits' change under the attack. The clean logits are constants."""
    clean_logits = jax.lax.stop_gradient(step.logits(step.start))
    return weight * (step.logits(step.adversarial) - clean_logits).var(axis=1)


def get_study() -> Study:
    recipe = fgsm_jax.load_config(pathlib.Path(__file__).parent.parent / "speedrun.py")
    base = fgsm_jax.override(recipe, PROXY_FIELDS)
    replaces_loss = {"method.cross_entropy_at": "nowhere"}
    ensembling = Stateful(init_average_prediction, temporal_ensembling, per_example=True)
    changes = {
        "Base": {},
        "Shifts of 2 pixels": {"data.crop_flip_shift": 2 / 32},
        "Rising step": {"method.attack": rising_step},
        "Self-distillation": replaces_loss | {"method.losses": (self_distillation,)},
        "Temporal ensembling": replaces_loss | {"method.losses": (ensembling,)},
        "Logit pairing": {"method.losses": (logit_pairing,)},
        "No label smoothing": {"method.label_smoothing": 0.0},
        "Three blocks a stage": {"model.blocks": (3, 3, 3), "model.width": 40},
        "One block a stage": {"model.blocks": (1, 1, 1), "model.width": 68},
    }
    configs = {label: fgsm_jax.override(base, fields) for label, fields in changes.items()}
    return Study("The speedrun's proxy at 0.2 PFLOP", cross(configs), seeds=(0, 1))
