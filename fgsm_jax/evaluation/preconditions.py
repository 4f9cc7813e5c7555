"""Checks, before any attack runs, that a model meets the assumptions of its attacks."""

from collections.abc import Sequence

import numpy as np

from fgsm_jax import arrays
from fgsm_jax.data.dataset import Split
from fgsm_jax.errors import InputError, blaming
from fgsm_jax.evaluation import frameworks, suites
from fgsm_jax.evaluation.attack import External
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.evaluation.suites import Stage
from fgsm_jax.models.network import Classifier
from fgsm_jax.threat import Threat

VIOLATIONS = {
    "masked_gradients",
    "saturated_probabilities",
    "random_model",
    "batch_dependence",
    "deterministic_model",
}
"""The names of the checks that refuse a model unless `allow_masked_gradients` is set."""

_RANDOM_START_COUNT = 8
_UNTRAINED_SAMPLE_SIZE = 32
_REPEATED_CALL_COUNT = 4
_MAX_CALLS_TO_FIND_RANDOMNESS = 32
_ROUNDING_ERRORS = {"bfloat16": 3e-2, "float16": 4e-3}


def convert_probabilities(model: AttackedModel, outputs: np.ndarray) -> np.ndarray:
    """Returns the clean logits. A model that returns probabilities is switched to their log."""
    finite = outputs[np.isfinite(outputs).all(axis=1)]
    # The tolerance of the sum is that of probabilities rounded to bfloat16.
    is_normalized = (np.abs(finite.sum(axis=1) - 1) < 2e-2).all()
    if not (len(finite) and is_normalized and (np.abs(finite - 0.5) < 0.5 + 1e-5).all()):
        return outputs
    # A float16 softmax underflows at float16's limit, also if its result is cast to float32.
    dtype = np.float16 if (finite.astype(np.float16) == finite).all() else np.float32
    model.min_probability = float(np.finfo(dtype).tiny)
    model.forget_traces()
    return np.log(np.maximum(outputs, np.float32(model.min_probability)))


def check_determinism(model: AttackedModel, images: np.ndarray) -> dict[str, str]:
    """Returns a violation if the model's randomness does not match the suite, by check name."""
    not_random = {
        "deterministic_model": "The suite rand is for randomised models, and this model's output "
        "does not vary between calls. A JAX function must draw from its argument `key`. For a "
        "deterministic model use race or autoattack."
    }
    if model.is_built_in:
        return not_random if model.is_random else {}

    def compute_logits(batch: np.ndarray) -> np.ndarray:
        return np.asarray(model.forward(model.put(batch), exact=True))

    tolerance = _ROUNDING_ERRORS.get(model.precision, 1e-4)
    copies = images[np.zeros(max(model.chunk, 2 * model.mesh.size), int)]
    first = compute_logits(copies)
    # A fresh trace shows noise that is drawn in Python.
    model.forget_traces()
    call_count = _MAX_CALLS_TO_FIND_RANDOMNESS if model.is_random else _REPEATED_CALL_COUNT
    varies = any(_differ(first, compute_logits(copies), tolerance) for _ in range(call_count))
    if model.is_random:
        return {} if varies else not_random
    # A fixed JAX key gives each row its own noise.
    if varies or _differ(first, first[:1], tolerance):
        return {
            "random_model": "The model's output for one image differs between calls or positions "
            "in the batch, and these attacks assume a deterministic model. Use the suite rand."
        }
    in_other_batch = compute_logits(np.vstack([copies[:1], 1 - copies[1:]]))
    if _differ(first[:1], in_other_batch[:1], max(tolerance, 1e-3)):
        return {
            "batch_dependence": "An image's logits depend on the other images in its batch, and "
            "attacks assume that they do not. Make batch norm use its running statistics."
        }
    return {}


def check_gradients(
    model: AttackedModel,
    attacks: Sequence[Stage],
    images: np.ndarray,
    labels: np.ndarray,
    logits: np.ndarray,
    threat: Threat,
    subject: str = "The model",
) -> dict[str, str]:
    """Returns a violation if `attacks`, which follow the model's gradients, cannot use them."""
    indices = np.flatnonzero(arrays.is_right(logits, labels))
    if not (attacks and threat.eps and len(indices)) or model.is_built_in:
        return {}
    if model.min_probability and (violation := _check_saturation(model, attacks, logits[indices])):
        return {"saturated_probabilities": f"{subject} returns probabilities, {violation}"}

    has_random_start = any(attack.has_random_start for attack in attacks)
    generator = np.random.default_rng(0)
    for start in range(1 + _RANDOM_START_COUNT * has_random_start):
        for first in range(0, len(indices), model.chunk):
            batch = indices[first : first + model.chunk]
            signs = generator.choice(np.array([-1, 1], np.float32), images[batch].shape)
            size = np.float32(threat.eps / threat.length(signs[:1])[0] if start else 0)
            with blaming(f"{subject}'s gradient", "The suite square needs no gradient."):
                gradients = model.gradients(
                    np.clip(images[batch] + size * signs, 0, 1), labels[batch]
                )
            if gradients[np.isfinite(gradients)].any():
                return {}
    # The gradient of a constant function is rightly zero.
    if (np.vstack([logits, model.logits(1 - images[: model.chunk])]) == logits[indices[0]]).all():
        return {}
    points = "every clean image" + " and at random starts" * has_random_start
    return {
        "masked_gradients": f"{subject}'s input gradient is zero or not finite at {points}, so "
        "gradient attacks would overstate its robustness. Common causes are no_grad(), detach(), "
        "stop_gradient and rounding in the forward pass. Wrap that operation with an approximate "
        "gradient (BPDA), or use the suite square or a transfer attack."
    }


def check_untrained(
    classifier: Classifier, attack_lists: Sequence[Sequence[Stage]], split: Split, threat: Threat
) -> None:
    """Refuses a network whose structure violates the assumptions of one of the suites."""
    images, labels, _ = frameworks.examples(classifier, *split.part(slice(_UNTRAINED_SAMPLE_SIZE)))
    for is_random in {suites.is_rand(attacks) for attacks in attack_lists}:
        with frameworks.open_model(classifier, images, labels, is_random=is_random) as model:
            logits = convert_probabilities(model, model.logits(images))
            attacks = suites.select_gradient_attacks([a for each in attack_lists for a in each])
            violations = check_determinism(model, images)
            violations |= check_gradients(model, attacks, images, logits.argmax(1), logits, threat)
        refuse_violations(violations)


def refuse_violations(violations: dict[str, str]) -> None:
    if violations:
        raise InputError(
            f"{' '.join(violations.values())} To score it regardless, set "
            "allow_masked_gradients=True (--allow-masked-gradients, or the config field "
            "eval.allow_masked_gradients), which the report records."
        )


def _check_saturation(model: AttackedModel, attacks: Sequence[Stage], logits: np.ndarray) -> str:
    if any(isinstance(attack, External) for attack in attacks):
        return "and the official AutoAttack needs logits. Remove the final softmax."
    floor = np.log(np.float32(model.min_probability))
    if count := int((logits <= floor).any(axis=1).sum()):
        return (
            f"which are saturated (below {model.min_probability:.1g}) for {count} images and have "
            "no gradient there. Remove the final softmax, so that it returns logits."
        )
    return ""


def _differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    with np.errstate(invalid="ignore"):
        a, b = (z / (np.linalg.norm(z, axis=1, keepdims=True) + 1e-10) for z in (a, b))
        return bool((np.linalg.norm(a - b, axis=1) > tolerance).any())
