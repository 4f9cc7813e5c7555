"""AutoAttack's `rand` version, for models whose output is a random draw."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fgsm_jax import arrays
from fgsm_jax.evaluation import apgd, losses
from fgsm_jax.evaluation.attack import Answer, Task, select


class State(NamedTuple):
    search: apgd.State
    wrong: jax.Array
    """The latest iterate that was misclassified, if `was_wrong`."""
    was_wrong: jax.Array


@dataclasses.dataclass(frozen=True)
class AveragedAPGD(apgd.APGD):
    """Untargeted APGD on the mean gradient of many draws (expectation over transformation).

    An error in one draw proves little, so no run stops early. At its end, one fresh draw judges the
    latest iterate that was misclassified, or else the one with the highest loss.
    """

    on_dlr: bool = False
    draws = 20

    @property
    def name(self) -> str:
        return "apgd-dlr-eot" if self.on_dlr else "apgd-ce-eot"

    @property
    def length(self) -> int:
        return self.steps + 2

    @property
    def objective(self) -> losses.Loss:
        return losses.dlr if self.on_dlr else losses.cross_entropy

    def is_eligible(self, task: Task, count: jax.Array, answer: Answer) -> jax.Array:
        return count > self.steps

    def init(self, task: Task) -> Any:
        return State(super().init(task), task.images, jnp.zeros(len(task.images), bool))

    def query(self, task: Task, state: Any, count: jax.Array) -> jax.Array:
        judged = select(state.was_wrong, state.wrong, state.search.best.points)
        return select(count > self.steps, judged, state.search.points)

    def step(self, task: Task, state: Any, count: jax.Array, answer: Answer) -> Any:
        is_wrong = ~arrays.is_right(answer.logits, task.labels)
        return State(
            super().step(task, state.search, count, answer),
            select(is_wrong, answer.points, state.wrong),
            state.was_wrong | is_wrong,
        )

    def settings(self, eps: float) -> dict[str, Any]:
        return {"steps": self.steps, "draws": self.draws}
