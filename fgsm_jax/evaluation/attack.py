"""The interface between an evaluation attack and the scheduler.

An attack never calls the model. It names the points to try and the loss to differentiate, and is
told the answer. So the model's passes compile once for all attacks, and may run in PyTorch.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import arrays
from fgsm_jax.evaluation.losses import Loss
from fgsm_jax.threat import Threat

MOST_TARGETS = 9


class Task(NamedTuple):
    """A batch of runs: each is one example with one restart or target.

    Attributes:
        length: The number of steps in a run.
        strongest: Each example's strongest point from the earlier attacks, if this one `continues`.
    """

    images: Any
    labels: Any
    targets: Any
    keys: Any
    threat: Threat
    length: Any = None
    strongest: Any = None


class Answer(NamedTuple):
    """What the model gave at `points`. Without a loss there is no gradient."""

    points: Any
    logits: Any
    loss: Any = None
    gradient: Any = None


class Move(NamedTuple):
    """One call of a model, and the function that makes the next state of its answer.

    Attributes:
        loss: What to differentiate, or None for a forward pass alone.
        is_on_source: Whether it calls a transfer attack's source, and not the model under attack.
    """

    loss: Loss | None
    update: Callable[[Task, Any, jax.Array, Answer], Any]
    is_on_source: bool = False


class History(NamedTuple):
    """What the attacks before this one found. Every host, and every resumption, sees the same.

    Attributes:
        standing: Which examples are not yet broken.
        attacked: How many examples are right when clean.
        clean_leads: The label's lead on each clean image: its margin, then over each target.
        leads: For each attack, the lowest lead that each run reached, or infinity if skipped.
        breaks: How many examples each attack broke.
        is_suspect: The examples for which a check has cast doubt on the gradients.
        has_no_gradient: Those for which a run began with a gradient of zero.
    """

    norm: str
    attacks: Sequence[Any]
    standing: np.ndarray
    attacked: int
    clean_leads: np.ndarray
    leads: Sequence[np.ndarray]
    breaks: Sequence[int]
    is_suspect: np.ndarray
    has_no_gradient: np.ndarray


class Attack(abc.ABC):
    """A pure `init` and `step` over per-example state. Subclasses are frozen dataclasses."""

    continues: ClassVar[bool] = False
    """Whether it starts from `task.strongest`."""
    is_optional: ClassVar[bool] = False
    """Whether a report leaves it out if it has `chosen` no run."""
    has_random_start: ClassVar[bool] = True
    """Whether it asks for a gradient at a random point, and not only on a path from the image."""
    ranks_by_distance: ClassVar[bool] = False
    """Whether its target classes are ranked by estimated distance, and not by clean logit."""
    draws: ClassVar[int] = 1
    """How many calls of a randomised model each gradient is averaged over."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def length(self) -> int:
        """The number of steps in a run."""

    @property
    def objective(self) -> Loss | None:
        return None

    @abc.abstractmethod
    def init(self, task: Task) -> Any:
        """A pytree of arrays with a row for each run."""

    def query(self, task: Task, state: Any, count: jax.Array) -> jax.Array:
        """The points to try next. `count` is how many steps each run has already taken."""
        return state

    @abc.abstractmethod
    def step(self, task: Task, state: Any, count: jax.Array, answer: Answer) -> Any:
        """The next state. The answer's gradient has zeros in place of NaNs."""

    def moves(self) -> Sequence[Move]:
        """The calls of a model that make up one step."""
        return [Move(self.objective, self.step)]

    def is_eligible(self, task: Task, count: jax.Array, answer: Answer) -> Any:
        """Which of the points would break their examples by being misclassified, if not all."""
        return True

    def expects_gradient(self, task: Task, answer: Answer) -> Any:
        """The runs for which a gradient of zero is a sign of masking, if not all."""
        return True

    def runs(self, num_classes: int) -> int:
        """How many restarts or targets each example gets."""
        return 1

    def targets(self, labels: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """The class that each run of each example aims at. An untargeted run has its label."""
        return labels[:, None]

    def chosen(self, history: History) -> Any:
        """Which runs of which examples to make, if not all."""
        return True

    @property
    def passes_in_a_run(self) -> int:
        """A forward and a backward pass each count as one."""
        return self.length * sum(2 * self.draws if move.loss else 1 for move in self.moves())

    def passes(self, num_classes: int) -> float:
        """The passes usually spent on an example that is never broken."""
        return self.passes_in_a_run * self.runs(num_classes)

    def settings(self, eps: float) -> dict[str, Any]:
        return dataclasses.asdict(self)  # type: ignore[call-overload]


@dataclasses.dataclass(frozen=True)
class External:
    """An attack that runs outside the scheduler, such as the official AutoAttack.

    Attributes:
        attack: Takes the model, images, labels and the threat. Returns images, and which of them it
            found to be misclassified.
        model: The model that the user made it for.
        check_problem: Takes the image shape, the number of classes and the norm, and raises an
            `InputError` if the attack does not support them.
    """

    name: str
    attack: Callable[..., tuple[np.ndarray, np.ndarray]]
    source: str
    model: Any
    check_problem: Callable[[tuple[int, ...], int, str], None]
    has_random_start: ClassVar[bool] = True

    def runs(self, num_classes: int) -> int:
        return 1

    def settings(self, eps: float) -> dict[str, Any]:
        return {"source": self.source}


def select(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` by example, over pytrees."""
    return jax.tree.map(
        lambda a, b: jnp.where(arrays.per_image(condition, a), a, b), chosen, otherwise
    )
