"""A method: its parts, and the order in which a training step calls them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from fgsm_jax.errors import InputError
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Stateful

Part = Callable[[Step], Any] | Stateful


def preset(**fields: Any) -> dict[str, Any]:
    """A preset that sets `method` fields."""
    return {f"method.{name}": value for name, value in fields.items()}


class Outcome(NamedTuple):
    """This device's loss, the next state of each stateful part, and the change to the weights."""

    loss: jax.Array
    states: dict[str, Any]
    perturbation: Any


class Method(NamedTuple):
    """A way to train. The names of its parts also name their state and their random draws.

    Attributes:
        augmentations: By name, in order. Each returns images, or images and soft labels.
        start: Returns the images from which the attack sets out.
        attack: Returns the adversarial images.
        weights: Returns a change to the weights for the losses to see, or None.
        losses: By name. Each returns a scalar or a value per example; their means are added.
        titles: What the log calls the losses whose names say little.
        label_smoothing: The share of each target that is moved off the true class.
        smoothing_form: Where that share goes: evenly to `all` classes, evenly to the
            `others`, or to the others in `random` proportions.
        all_passes_move_statistics: Whether every training-mode pass moves the running
            statistics, as in PyTorch, or only the first pass that a loss asks for.
    """

    augmentations: Mapping[str, Part]
    start: Part
    attack: Part
    weights: Part
    losses: Mapping[str, Part]
    titles: Mapping[str, str]
    label_smoothing: float = 0.0
    smoothing_form: str = "all"
    all_passes_move_statistics: bool = False

    def parts(self) -> dict[str, Part]:
        return {
            **{f"augmentation {name}": part for name, part in self.augmentations.items()},
            **{"start": self.start, "attack": self.attack, "weight perturbation": self.weights},
            **{f"loss {name}": loss for name, loss in self.losses.items()},
        }

    def run(self, step: Step, states: Mapping[str, Any]) -> Outcome:
        parts, next_states = self.parts(), {}

        def call(step: Step, name: str, is_loss: bool = False) -> Any:
            step.enter(name, is_loss)
            if not isinstance(part := parts[name], Stateful):
                return part(step)
            value, state = part.apply(step, states[name])
            chex.assert_trees_all_equal_shapes_and_dtypes(state, states[name])
            next_states[name] = jax.lax.stop_gradient(state)
            return value

        def total_loss(step: Step) -> jax.Array:
            terms = []
            for name in self.losses:
                value = call(step, f"loss {name}", is_loss=True)
                terms.append(jnp.mean(_shaped(value, f"loss {name}", (), step.labels.shape)))
                step.log(f"{self.titles.get(name, name)}_loss", terms[-1])
            return jnp.stack(terms).sum()

        shape = step.clean.shape
        for name in (f"augmentation {name}" for name in self.augmentations):
            value = call(step, name)
            images, targets = value if isinstance(value, tuple) else (value, None)
            if targets is not None:
                _shaped(targets, f"{name}, for its labels,", (shape[0], step.num_classes))
            step.replace_batch(_shaped(images, name, shape), targets)
        step.start = step.constant(_shaped(call(step, "start"), "start", shape))
        step.adversarial = step.constant(_shaped(call(step, "attack"), "attack", shape))
        step.total_loss = total_loss
        perturbation = step.perturb_weights(call(step, "weight perturbation"))
        return Outcome(total_loss(step), next_states, perturbation)


def _shaped(value: Any, part: str, *shapes: tuple[int, ...]) -> jax.Array:
    found = getattr(value, "shape", () if isinstance(value, int | float) else type(value).__name__)
    if found not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"The {part} must return the shape {wanted}, not {found}.")
    return value
