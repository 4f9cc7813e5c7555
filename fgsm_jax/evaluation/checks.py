"""Signs that a measured robustness should not be trusted. Each is a name and a message."""

from collections.abc import Sequence

import numpy as np

from fgsm_jax import threat
from fgsm_jax.evaluation.apgd import APGD, SATURATING_MARGIN
from fgsm_jax.evaluation.ledger import Ledger
from fgsm_jax.evaluation.losses import FEWEST_DLR_CLASSES
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.evaluation.pgd import PGD
from fgsm_jax.evaluation.square import Square
from fgsm_jax.evaluation.suites import Stage

_MOST_LEFT_TO_SQUARE = 0.002


class RobustnessWarning(UserWarning):
    """The model or the settings may make it look more robust than it is."""


def of_settings(attacks: Sequence[Stage], ball: threat.Threat, num_classes: int) -> dict[str, str]:
    found, eps = {}, ball.eps
    for attack in attacks:
        if isinstance(attack, PGD):
            size = threat.parse_radius(attack.size(eps), "step_size", ball.norm)
            shown, radius = threat.format_radius(size), threat.format_radius(eps)
            if attack.steps * size < eps * (1 - 1e-6):
                found["short_attack"] = (
                    f"{attack.steps} steps of {shown} cannot reach eps={radius}."
                )
            if size > 2 * eps > 0:
                found["overshooting_attack"] = (
                    f"One step of {shown} overshoots the whole ball of {radius}."
                )
        if isinstance(attack, APGD) and attack.targeted and num_classes < FEWEST_DLR_CLASSES:
            found["non_standard"] = (
                f"With {num_classes} classes APGD-T uses the margin in place of the DLR loss, "
                "so this result is non-standard."
            )
    return found


def check_outputs(model: AttackedModel, logits: np.ndarray) -> dict[str, str]:
    found = {}
    if non_finite := int((~np.isfinite(logits).all(axis=1)).sum()):
        found["non_finite_outputs"] = (
            f"{non_finite} images have non-finite logits, and count as wrong."
        )
    if model.min_probability:
        found["softmax_outputs"] = (
            "The model returns probabilities, so their logarithm was attacked."
        )
    return found


def is_flat(logits: np.ndarray) -> bool:
    """Whether the logits lie so close together that cross-entropy ignores which class is near.

    A spread under log(classes) cannot give any class a probability of over a half.
    """
    finite, classes = logits[np.isfinite(logits).all(axis=1)], logits.shape[1]
    return classes > 2 and len(finite) > 0 and np.median(np.ptp(finite, axis=1)) < np.log(classes)


def is_saturated(logits: np.ndarray) -> bool:
    """Whether some top logit leads by so much that float32 cross-entropy has no gradient."""
    top = np.sort(logits[np.isfinite(logits).all(axis=1)], axis=1)
    return bool((top[:, -1] - top[:, -2] > SATURATING_MARGIN).any())


def of_outcome(attacks: Sequence[Stage], ledger: Ledger) -> dict[str, str]:
    found = {}
    if count := int(ledger.zero_gradient.sum()):
        found["zero_gradients"] = (
            f"{count} examples have zero input gradients, which blind gradient attacks. "
            "The model may be masking its gradients."
        )
    if count := int(ledger.nan_gradient.sum()):
        found["nan_gradients"] = f"{count} examples have NaN gradients, which were taken as zero."
    squares = [stage for stage, each in enumerate(attacks) if stage and isinstance(each, Square)]
    if (share := np.isin(ledger.broken_by, squares).mean()) > _MOST_LEFT_TO_SQUARE:
        found["square_beats_gradients"] = (
            f"Square broke {share:.1%} of the examples after the gradient attacks failed on "
            "them. The model may be masking its gradients."
        )
    return found
