"""An attack that takes its gradients from another model."""

import dataclasses
from typing import Any

from fgsm_jax.evaluation.attack import Move
from fgsm_jax.evaluation.pgd import PGD


@dataclasses.dataclass(frozen=True)
class Transfer(PGD):
    """PGD on `source`, with every iterate tried on the model under attack.

    It runs on after the source is fooled, and needs no gradient of the model under attack.

    Attributes:
        source: Any model that `evaluate` takes, for the same images and classes.
    """

    restarts: int = 1
    # Compiled programs are kept by attack, and do not depend on the source.
    source: Any = dataclasses.field(kw_only=True, compare=False)

    @property
    def name(self) -> str:
        return f"transfer-{super().name}"

    def moves(self) -> list[Move]:
        return [
            Move(None, lambda task, state, count, answer: state),
            Move(self.objective, self.step, is_on_source=True),
        ]

    def settings(self, eps: float) -> dict[str, Any]:
        return {name: value for name, value in super().settings(eps).items() if name != "source"}
