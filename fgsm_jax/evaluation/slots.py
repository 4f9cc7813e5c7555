"""The device's side of the scheduler: a batch whose rows take runs from a queue by themselves.

Each device holds its own examples and their queue, so no step needs the host or another device.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from fgsm_jax import arrays, randomness
from fgsm_jax.devices import SPLIT, WHOLE
from fgsm_jax.evaluation import losses
from fgsm_jax.evaluation.attack import Answer, Attack, Task, select

CLAIMED = -jnp.inf
"""The margin of a misclassified point, which ends the example's runs and awaits confirmation."""
_UNSCORED = float(jnp.finfo(jnp.float32).max)


class Work(NamedTuple):
    """Examples, and the queue of runs on them, in which `examples` points into the tables.

    Attributes:
        numbers: Each example's position in the evaluation.
        is_patient: The example makes no claim, and all of its runs go on to their end.
    """

    images: Any
    labels: Any
    numbers: Any
    is_patient: Any
    strongest: Any
    examples: Any
    runs: Any
    targets: Any


class Rules(NamedTuple):
    """What all runs share."""

    threat: Any
    key_data: Any
    length: Any


class Findings(NamedTuple):
    """Each example's strongest point, its margin there and two checks. Then each run's progress."""

    points: Any
    margins: Any
    zero_gradient: Any
    nan_gradient: Any
    is_waiting: Any
    is_finished: Any
    leads: Any


class Rows(NamedTuple):
    """The batch. `jobs` are places in the queue, and the last three are the next question."""

    jobs: Any
    is_busy: Any
    count: Any
    key_data: Any
    state: Any
    points: Any
    labels: Any
    targets: Any


class Status(NamedTuple):
    """All that the host reads while an attack runs: one value for each device."""

    busy: Any
    waiting: Any
    steps_left: Any
    """Of all the busy rows together."""
    longest: Any


def idle_rows(attack: Attack, size: int, work: Work, rules: Rules) -> Rows:
    """The shapes of a batch. Filled with zeros it is idle, and `advance` gives it work."""

    def shapes(work: Work, rules: Rules) -> Rows:
        jobs = jnp.zeros(size, jnp.int32)
        key_data = _key_data(work, rules, jobs)
        task = _task(work, rules, jobs, key_data)
        return Rows(jobs, jobs > 0, jobs, key_data, attack.init(task), task.images, jobs, jobs)

    return jax.eval_shape(shapes, work, rules)


@functools.lru_cache(maxsize=64)
def advance(attack: Attack, move: int, mesh: Mesh, branches: bool) -> Any:
    """The program that takes in the model's answer and asks the next question.

    Args:
        branches: Whether to skip the work of starting runs in a step where none starts. On a GPU
            the branch would cost more than the work.
    """

    def program(
        rows: Rows, findings: Findings, answer: Answer, work: Work, rules: Rules
    ) -> tuple[Rows, Findings, jax.Array]:
        moves, answer = attack.moves(), answer._replace(points=rows.points)
        task = _task(work, rules, rows.jobs, rows.key_data)
        if not moves[move].is_on_source:
            findings = _noted(attack, findings, work, rows, task, answer)
        if answer.gradient is not None:
            answer = answer._replace(gradient=jnp.nan_to_num(answer.gradient))
        rows = rows._replace(state=moves[move].update(task, rows.state, rows.count, answer))
        if move == len(moves) - 1:
            rows, findings = _retired(rows, findings, work, rules)
            rows, findings = _refilled(attack, rows, findings, work, rules, branches)

        task = _task(work, rules, rows.jobs, rows.key_data)
        points = attack.query(task, rows.state, rows.count)
        left = rows.is_busy * (rules.length - rows.count)
        status = Status(rows.is_busy.sum(), findings.is_waiting.sum(), left.sum(), left.max())
        rows = rows._replace(points=points, labels=task.labels, targets=task.targets)
        return rows, findings, jnp.stack(status)[None]

    return _on_each_device(program, mesh, (*[SPLIT] * 4, WHOLE), donate_argnums=(0, 1))


@functools.lru_cache(maxsize=64)
def shrink(size: int, mesh: Mesh) -> Any:
    """The program that moves each device's busy rows into a smaller batch."""

    def program(rows: Rows) -> Rows:
        kept = jnp.argsort(~rows.is_busy)[:size]
        return jax.tree.map(lambda leaf: leaf[kept], rows)

    return _on_each_device(program, mesh, (SPLIT,))


def _on_each_device(program: Any, mesh: Mesh, specs: Any, **options: Any) -> Any:
    mapped = jax.shard_map(program, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)
    return jax.jit(mapped, out_shardings=NamedSharding(mesh, SPLIT), **options)


def _key_data(work: Work, rules: Rules, jobs: jax.Array) -> jax.Array:
    """A run's randomness depends on the seed, attack, example and run alone."""
    key = jax.random.wrap_key_data(rules.key_data)
    keys = randomness.example_keys(key, work.numbers[work.examples[jobs]])
    return jax.random.key_data(randomness.fold_in(keys, work.runs[jobs]))


def _task(work: Work, rules: Rules, jobs: jax.Array, key_data: jax.Array) -> Task:
    at = work.examples[jobs]
    return Task(
        work.images[at],
        work.labels[at],
        work.targets[jobs],
        jax.random.wrap_key_data(key_data),
        rules.threat,
        rules.length,
        None if work.strongest is None else work.strongest[at],
    )


def _noted(
    attack: Attack, findings: Findings, work: Work, rows: Rows, task: Task, answer: Answer
) -> Findings:
    # An index past the end writes nothing.
    nowhere, at = len(work.images), work.examples[rows.jobs]
    own = jnp.where(rows.is_busy, at, nowhere)
    if answer.gradient is not None:
        size = jnp.nan_to_num(jnp.abs(answer.gradient), nan=jnp.inf, posinf=jnp.inf).max((1, 2, 3))
        is_zero = (rows.count == 0) & (size == 0) & attack.expects_gradient(task, answer)
        findings = findings._replace(
            zero_gradient=findings.zero_gradient.at[own].max(is_zero),
            nan_gradient=findings.nan_gradient.at[own].max(~jnp.isfinite(size)),
        )

    # The clean image, and a point that has to be pulled into the ball, serve only until a
    # real one is tried.
    points, is_eligible = answer.points, attack.is_eligible(task, rows.count, answer)
    if is_eligible is not True:
        points = select(is_eligible, points, task.threat.project(points, task.images))
    is_scored = is_eligible & (points != task.images).any(axis=(1, 2, 3))
    margins = jnp.nan_to_num(losses.margin(answer.logits, task.labels), nan=-_UNSCORED)
    margins = jnp.where(is_scored, margins, _UNSCORED)
    claims = is_eligible & ~arrays.is_right(answer.logits, task.labels) & ~work.is_patient[at]
    margins = jnp.where(claims, CLAIMED, margins).astype(findings.margins.dtype)

    # Several rows may work on one example, and only the first of the strongest writes its point.
    lowest = findings.margins.at[own].min(margins)
    best = jnp.where((margins == lowest[at]) & (findings.margins[at] > CLAIMED), own, nowhere)
    order = jnp.arange(len(own), dtype=jnp.int32)
    first = jnp.full(nowhere, len(own), jnp.int32).at[best].min(order)
    lead = losses.lead(answer.logits, task.labels, task.targets).astype(findings.leads.dtype)
    return findings._replace(
        points=findings.points.at[jnp.where(first[at] == order, best, nowhere)].set(points),
        margins=lowest,
        leads=findings.leads.at[rows.jobs].min(jnp.where(rows.is_busy, lead, jnp.inf)),
    )


def _retired(rows: Rows, findings: Findings, work: Work, rules: Rules) -> tuple[Rows, Findings]:
    """Counts the step, and drops the runs that have ended or whose examples are claimed."""
    count = rows.count + rows.is_busy
    has_ended = rows.is_busy & (count == rules.length)
    is_open = (findings.margins > CLAIMED)[work.examples]
    is_busy = rows.is_busy & ~has_ended & is_open[rows.jobs]
    return rows._replace(count=count, is_busy=is_busy), findings._replace(
        is_waiting=findings.is_waiting & is_open,
        is_finished=findings.is_finished.at[rows.jobs].max(has_ended),
    )


def _refilled(
    attack: Attack, rows: Rows, findings: Findings, work: Work, rules: Rules, branches: bool
) -> tuple[Rows, Findings]:
    """Gives the first waiting runs to the idle rows."""

    def start(rows: Rows, is_waiting: jax.Array) -> tuple[Rows, jax.Array]:
        place_in_line, turn = jnp.cumsum(is_waiting), jnp.cumsum(~rows.is_busy)
        is_new = ~rows.is_busy & (turn <= place_in_line[-1])
        next_jobs = jnp.searchsorted(place_in_line, turn, method="scan_unrolled")
        jobs = jnp.where(is_new, next_jobs, rows.jobs).astype(rows.jobs.dtype)
        key_data = _key_data(work, rules, jobs)
        state = attack.init(_task(work, rules, jobs, key_data))
        return rows._replace(
            jobs=jobs,
            is_busy=rows.is_busy | is_new,
            count=jnp.where(is_new, 0, rows.count),
            key_data=key_data,
            state=select(is_new, state, rows.state),
        ), is_waiting & (place_in_line > turn[-1])

    is_needed = findings.is_waiting.any() & ~rows.is_busy.all()
    if branches:
        rows, is_waiting = jax.lax.cond(
            is_needed, start, lambda *same: same, rows, findings.is_waiting
        )
    else:
        rows, is_waiting = start(rows, findings.is_waiting)
    return rows, findings._replace(is_waiting=is_waiting)
