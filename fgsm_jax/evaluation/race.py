"""The suite `race`: short runs on every target, then longer ones only where a break is likeliest.

Each example has a lane for each target class, and an untargeted one. Lanes are ranked by the share
of their clean lead that the best run so far has left. The rounds have quotas, which bound the cost.
Square probes the closest survivors, and if it shows that gradients mislead, AutoAttack's four
attacks take over.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import randomness, threat
from fgsm_jax.evaluation import losses, target_ranking
from fgsm_jax.evaluation.apgd import APGD
from fgsm_jax.evaluation.attack import MOST_TARGETS, Answer, Attack, History, Task
from fgsm_jax.evaluation.fab import FAB
from fgsm_jax.evaluation.pgd import PGD
from fgsm_jax.evaluation.square import Square
from fgsm_jax.evaluation.square import State as SquareState

_MOMENTUM = 0.5
_GRAIN = 8
"""Quotas are multiples of this, which fill the batches."""

_SHORT_RUN = 50
_BUDGET = 330
"""Passes for each standing example, without padding, beyond which no optional round is run."""

# Leads are in shares of the clean lead. On honest gradients the first two stay near zero.
_DOUBTFUL_GAIN = 0.0015
_DOUBTFUL_SPREAD = 0.025
_MISLEADING_GAIN = 0.02
_MANY_BREAKS = 0.01


class State(NamedTuple):
    points: jax.Array
    direction: jax.Array


@dataclasses.dataclass(frozen=True)
class Round(Attack):
    """Steepest descent of a lane's lead, with momentum and steps that shrink to nothing.

    Attributes:
        quota: How many lanes it runs for each standing example, or None for all of them.
        if_paying: Run only if one of the last two rounds broke an example, and the budget allows.
    """

    # The device's program reads none of these, so rounds share it.
    number: int = dataclasses.field(compare=False)
    steps: int = dataclasses.field(compare=False)
    quota: float | None = dataclasses.field(default=None, compare=False)
    if_paying: bool = dataclasses.field(default=False, compare=False)
    is_optional = True
    ranks_by_distance = True

    @property
    def name(self) -> str:
        return f"round {self.number}"

    @property
    def length(self) -> int:
        return self.steps + 1

    @property
    def objective(self) -> losses.Loss:
        return losses.toward_target

    def runs(self, num_classes: int) -> int:
        return 1 + min(target_ranking.MAX_TARGETS, num_classes - 1)

    def targets(self, labels: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        return np.column_stack([labels, rivals])

    def passes(self, num_classes: int) -> float:
        if self.quota is not None:
            return self.passes_in_a_run * self.quota
        return super().passes(num_classes) + target_ranking.get_probe_count(num_classes)

    def chosen(self, history: History) -> Any:
        if self.quota is None:
            return True
        breaks = [history.breaks[stage] for stage in _stages(history, Round)]
        lanes = _closest(_shares_left(history), self.quota, history)
        is_affordable = _spent(history) + lanes.sum() * self.passes_in_a_run <= _BUDGET * _basis(
            history
        )
        return lanes & (not self.if_paying or (any(breaks[-2:]) and is_affordable))

    def init(self, task: Task) -> State:
        """Short runs do best from the clean image. Long ones start on the ball's surface."""
        ball = task.threat
        noise = ball.sample(randomness.drawing(task.keys, task.images.dtype), task.images.shape[1:])
        change = jnp.where(task.length > _SHORT_RUN, ball.eps * ball.direction(noise), 0)
        return State(threat.clip(task.images + change), jnp.zeros_like(change))

    def query(self, task: Task, state: State, count: jax.Array) -> jax.Array:
        return state.points

    def step(self, task: Task, state: State, count: jax.Array, answer: Answer) -> State:
        direction = _MOMENTUM * state.direction + threat.NORMS["l2"].steepest(answer.gradient)
        left = 1 - count / (task.length - 1)
        size = task.threat.eps * jnp.where(task.length > _SHORT_RUN, left**2, left + left**2)
        return State(
            task.threat.ascend(state.points, direction, size, around=task.images), direction
        )


@dataclasses.dataclass(frozen=True)
class Probe(Square):
    """Small squares from the best point of the closest survivors."""

    proposals: int = 300
    quota: float = 0.1
    continues = True
    is_optional = True

    @property
    def name(self) -> str:
        return "square probe"

    def passes(self, num_classes: int) -> float:
        return self.quota * self.length

    def chosen(self, history: History) -> np.ndarray:
        return _closest_examples(self.quota, history)

    def init(self, task: Task) -> SquareState:
        return SquareState(task.strongest, jnp.full(len(task.images), jnp.inf, task.images.dtype))

    def stage(self, count: jax.Array) -> jax.Array:
        return 3 + 4 * count // self.length


@dataclasses.dataclass(frozen=True)
class SecondProbe(Square):
    """Square from its own start, which gets past the plateaus on which gradient steps end."""

    proposals: int = 1200
    quota: float = 0.04
    is_optional = True

    @property
    def name(self) -> str:
        return "second square probe"

    def passes(self, num_classes: int) -> float:
        return 0

    def chosen(self, history: History) -> np.ndarray:
        return _closest_examples(self.quota, history) & _is_doubtful(history)


@dataclasses.dataclass(frozen=True)
class FABProbe(FAB):
    """FAB, which leaves the ball and can come back to it on the far side of a plateau."""

    steps: int = 70
    quota: float = 0.2
    is_optional = True

    @property
    def name(self) -> str:
        return "fab probe"

    def passes(self, num_classes: int) -> float:
        return 0

    def chosen(self, history: History) -> np.ndarray:
        shares = _shares_left(history)[:, 1 : 1 + MOST_TARGETS]
        return _closest(shares, self.quota, history) & _is_doubtful(history)


class _Fallback(Attack):
    """An attack for the examples whose gradients cannot be trusted."""

    is_optional = True

    def passes(self, num_classes: int) -> float:
        return 0

    def chosen(self, history: History) -> np.ndarray:
        return _is_misled(history)[:, None]


class FallbackFAB(_Fallback, FAB):
    def chosen(self, history: History) -> np.ndarray:
        """Under L2 it breaks examples that seem far from breaking, so doubt is reason enough."""
        has_paid = history.breaks[_stages(history, FABProbe)[-1]] > 0
        is_wanted = has_paid or (history.norm == "l2" and _is_doubtful(history))
        return ((history.is_suspect | is_wanted) & ~history.has_no_gradient)[:, None]


class FallbackSquare(_Fallback, Square):
    pass


class FallbackAPGD(_Fallback, APGD):
    def chosen(self, history: History) -> np.ndarray:
        """Also for a model on which restarts go on paying to the end of the budget."""
        late = [at for at in _stages(history, Round) if history.attacks[at].if_paying]
        still_pays = _are_many(sum(history.breaks[at] for at in late), history)
        return (_is_misled(history) | still_pays)[:, None]


class FallbackRestarts(_Fallback, PGD):
    """Many short runs from random starts, which can leave a region of zero gradient."""

    def chosen(self, history: History) -> np.ndarray:
        return history.has_no_gradient[:, None]


class Polish(_Fallback, Probe):
    @property
    def name(self) -> str:
        return "square from the best point"


class FinePolish(Polish):
    """Spends on the smallest squares what an example was spared of FAB."""

    @property
    def name(self) -> str:
        return "fine squares"

    def chosen(self, history: History) -> np.ndarray:
        leads = history.leads[_stages(history, FallbackFAB)[-1]]
        return super().chosen(history) & (leads == np.inf).all(axis=1, keepdims=True)

    def stage(self, count: jax.Array) -> jax.Array:
        return super().stage(count) + 2


def _stages(history: History, kind: type) -> list[int]:
    return [stage for stage, attack in enumerate(history.attacks) if type(attack) is kind]


def _basis(history: History) -> float:
    """What quotas are shares of. A few survivors of many examples are worth more work each."""
    return max(history.standing.sum(), history.attacked / 2)


def _spent(history: History) -> float:
    """The lanes that the ranking by distance adds do not count against the budget."""
    lane_count = 1 + target_ranking.MAX_TARGETS_BY_LOGIT
    return sum(
        (history.leads[at][:, :lane_count] < np.inf).sum() * history.attacks[at].passes_in_a_run
        for kind in (Round, Probe, SecondProbe, FABProbe)
        for at in _stages(history, kind)
    )


def _are_many(breaks: int, history: History) -> bool:
    return breaks >= max(_MANY_BREAKS * history.attacked, 2)


def _shares(history: History, stage: int) -> np.ndarray:
    """Of each clean lead, what a stage's runs left. A run that was not made has infinity."""
    leads = history.leads[stage]
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.nan_to_num(
            leads / history.clean_leads[:, : leads.shape[1]], nan=np.inf, posinf=np.inf
        )


def _shares_left(history: History, before: float = math.inf) -> np.ndarray:
    rounds = [_shares(history, at) for at in _stages(history, Round) if at < before]
    return np.minimum(np.minimum.reduce(rounds), 1)


def _closest(shares: np.ndarray, quota: float, history: History) -> np.ndarray:
    count = _GRAIN * math.ceil(quota * _basis(history) / _GRAIN)
    shares = np.where(history.standing[:, None], shares, np.inf)
    # Of lanes that have not moved, those with the least lead come first.
    order = np.lexsort((history.clean_leads[:, : shares.shape[1]].ravel(), shares.ravel()))
    is_chosen = np.isin(np.arange(shares.size), order[:count]).reshape(shares.shape)
    return is_chosen & history.standing[:, None]


def _closest_examples(quota: float, history: History) -> np.ndarray:
    return _closest(_shares_left(history).min(axis=1, keepdims=True), quota, history)


def _is_doubtful(history: History) -> bool:
    probe = _stages(history, Probe)[-1]
    gains = history.breaks[probe] > 0 or _gain(history, probe) > _DOUBTFUL_GAIN
    return gains or _spread(history) > _DOUBTFUL_SPREAD


def _is_misled(history: History) -> np.ndarray:
    """For each example."""
    probe, second, fab = (_stages(history, kind)[-1] for kind in (Probe, SecondProbe, FABProbe))
    is_proven = (
        history.breaks[second] + history.breaks[fab] > 0
        or any(
            _are_many(history.breaks[at], history) for at in (probe, *_stages(history, FallbackFAB))
        )
        or max(_gain(history, probe), _gain(history, second)) > _MISLEADING_GAIN
    )
    return history.is_suspect | history.has_no_gradient | is_proven


def _gain(history: History, probe: int) -> float:
    """How far Square got below the lowest margin of the rounds before it, on average."""
    rounds = [history.leads[at].min(axis=1) for at in _stages(history, Round) if at < probe]
    reached = history.leads[probe][:, 0]
    ran = reached < np.inf
    gains = (np.minimum.reduce(rounds)[ran] - reached[ran]) / (history.clean_leads[ran, 0] + 1e-30)
    return float(np.clip(gains, 0, 1).mean()) if ran.any() else 0.0


def _spread(history: History) -> float:
    """How far the last round ended from the earlier runs in its lanes, on average."""
    last = _stages(history, Round)[-1]
    now = _shares(history, last)
    ran = now < np.inf
    return float(np.abs(now - _shares_left(history, last))[ran].mean()) if ran.any() else 0.0


STAGES: tuple[Attack, ...] = (
    Round(1, steps=2),
    Round(2, steps=8, quota=1.5),
    Round(3, steps=30, quota=0.5),
    Round(4, steps=100, quota=0.25),
    Round(5, steps=100, quota=0.125),
    Probe(),
    SecondProbe(),
    FABProbe(),
    *(Round(number, steps=100, quota=0.125, if_paying=True) for number in range(6, 10)),
    # With all of the above and some padding, these stay within the cost of standard AutoAttack.
    FallbackFAB(70),
    FallbackRestarts(steps=10, restarts=10),
    FallbackSquare(4000),
    FallbackAPGD(),
    FallbackAPGD(targeted=True, steps=40),
    Polish(1000),
    FinePolish(2000),
)
