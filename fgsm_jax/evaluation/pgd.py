"""FGSM and PGD with restarts."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax

from fgsm_jax import randomness, threat
from fgsm_jax.errors import InputError, unknown
from fgsm_jax.evaluation.attack import Answer, Attack, Task
from fgsm_jax.evaluation.losses import Loss, log_odds_of_error, negative_margin

_MOST_STEPS, _MOST_RESTARTS = 1_000_000, 1000


_LOSSES = {
    "cross-entropy": log_odds_of_error,
    "margin": negative_margin,
    "ce": log_odds_of_error,
    "cw": negative_margin,
}


@dataclasses.dataclass(frozen=True)
class _Untargeted:
    """A user's loss, which takes no targets."""

    loss: Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(hash=False)

    def __call__(self, logits: jax.Array, labels: jax.Array, targets: Any) -> jax.Array:
        return self.loss(logits, labels)


@dataclasses.dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient ascent. Any misclassified iterate of any restart breaks an example.

    Attributes:
        step_size: On the pixel scale. By default eps / 4, which is 2/255 at 8/255, or
            eps / steps if there are fewer than 4 steps, so that they reach eps.
        loss: What to raise: `"cross-entropy"` (or `"ce"`), `"margin"` (or `"cw"`), or a function
            from logits and labels to each example's loss.
    """

    steps: int = 50
    restarts: int = 10
    step_size: float | str | None = None
    random_start: bool = True
    loss: str | Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(
        default="cross-entropy", hash=False
    )

    def __post_init__(self) -> None:
        are_whole = all(isinstance(n, numbers.Integral) for n in (self.steps, self.restarts))
        if not (
            are_whole and 0 < self.steps <= _MOST_STEPS and 0 < self.restarts <= _MOST_RESTARTS
        ):
            raise InputError(
                f"PGD takes 1 to {_MOST_STEPS} steps and 1 to {_MOST_RESTARTS} restarts, "
                f"not {self.steps!r} and {self.restarts!r}."
            )
        if not callable(self.loss) and str(self.loss).lower() not in _LOSSES:
            raise unknown("PGD loss", self.loss, _LOSSES)
        self.size(0.0)

    @property
    def objective(self) -> Loss:
        return _Untargeted(self.loss) if callable(self.loss) else _LOSSES[self.loss.lower()]

    @property
    def name(self) -> str:
        name = "fgsm" if self.is_fgsm else f"pgd-{self.steps}-{self.restarts}"
        return f"{name}-margin" if self.objective is negative_margin else name

    @property
    def length(self) -> int:
        return self.steps + 1

    @property
    def is_fgsm(self) -> bool:
        return self.steps == 1 and not self.random_start

    @property
    def has_random_start(self) -> bool:  # type: ignore[override]
        return self.random_start

    def runs(self, num_classes: int) -> int:
        return self.restarts

    def size(self, eps: Any) -> Any:
        if self.step_size is not None:
            return threat.parse_radius(self.step_size, "step_size", norm=None)
        return eps / min(self.steps, 4)

    def init(self, task: Task) -> jax.Array:
        if not self.random_start:
            return task.images
        change = task.threat.sample(
            randomness.drawing(task.keys, task.images.dtype), task.images.shape[1:]
        )
        return threat.clip(task.images + change)

    def step(self, task: Task, state: jax.Array, count: jax.Array, answer: Answer) -> jax.Array:
        size = self.size(task.threat.eps)
        return task.threat.ascend(state, answer.gradient, size, around=task.images)

    def settings(self, eps: float) -> dict[str, Any]:
        named = (name for name, function in _LOSSES.items() if function is self.objective)
        loss = next(named, getattr(self.loss, "__name__", "custom"))
        return {**vars(self), "step_size": self.size(eps), "loss": loss}
