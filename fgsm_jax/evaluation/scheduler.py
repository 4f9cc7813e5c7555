"""Runs one attack over many examples, spending passes only on those that are not yet broken.

A run is one example with one restart or target. A block of examples and the queue of their runs go
to the devices once. The host then only dispatches steps, and reads a few counts now and then.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from fgsm_jax import console, devices, randomness
from fgsm_jax.evaluation import slots
from fgsm_jax.evaluation.attack import Answer, Attack, External, Move
from fgsm_jax.evaluation.ledger import STANDING, Ledger
from fgsm_jax.evaluation.model import AttackedModel, power_of_two
from fgsm_jax.evaluation.slots import Findings, Status, Work
from fgsm_jax.threat import Threat

_BYTES_OF_IMAGES_ON_A_DEVICE = 1 << 27
_MOST_RUNS_ON_A_DEVICE = 1 << 17
_MOST_STEPS_BETWEEN_SYNCS = 50
_EXTERNAL_BATCH = 250


@dataclasses.dataclass(frozen=True)
class Problem:
    model: AttackedModel
    sources: Mapping[int, AttackedModel]
    """Of the transfer attacks, by stage."""
    images: np.ndarray
    labels: np.ndarray
    rivals: np.ndarray
    """Each example's wrong classes, from the highest clean logit down."""
    nearest_classes: np.ndarray
    """The same, with the last indices given to the classes at the lowest estimated distance."""
    threat: Threat
    seed: int

    def passes(self) -> int:
        return sum(each.passes for each in (self.model, *self.sources.values()))


def run(attack: Attack | External, stage: int, problem: Problem, ledger: Ledger) -> None:
    """Attacks this host's share of the standing examples, and enters the results."""
    waiting = ledger.waiting(stage)
    mine = ledger.own_examples[waiting[ledger.own_examples].any(axis=1)]
    if isinstance(attack, External):
        _run_external(attack, stage, problem, ledger, mine)
        return
    count, runs = problem.model.mesh.size, waiting.shape[1]
    fitting = min(
        _BYTES_OF_IMAGES_ON_A_DEVICE // problem.images[0].nbytes, _MOST_RUNS_ON_A_DEVICE // runs
    )
    # One size of the tables serves every block, so that their program is compiled once.
    room = min(power_of_two(len(ledger.own_examples) / count), max(fitting, 1))
    total, layout = int(waiting[mine].sum()) * attack.length, "{l_bar}{bar}| {elapsed}<{remaining}"
    with console.progress(attack.name, total, bar_format=layout) as bar:
        for examples in np.array_split(mine, -(-len(mine) // (room * count))) if len(mine) else ():
            refuted = _Block(attack, stage, problem, ledger, examples, room, False).run(bar)
            if len(refuted):
                # Such an example is within rounding of the boundary. Its runs now go on to
                # their end, and the point of the lowest margin is judged.
                _Block(attack, stage, problem, ledger, refuted, room, True).run(bar)


def _run_external(
    attack: External, stage: int, problem: Problem, ledger: Ledger, examples: np.ndarray
) -> None:
    with console.progress(attack.name, len(examples)) as bar:
        size = min(problem.model.batch_size, _EXTERNAL_BATCH)
        for first in range(0, len(examples), size):
            batch = examples[first : first + size]
            points, fooled = attack.attack(
                problem.model.function, problem.images[batch], problem.labels[batch], problem.threat
            )
            fooled |= ~problem.model.is_right(points, problem.labels[batch])
            for example, image in zip(batch[fooled], points[fooled], strict=True):
                ledger.record(stage, example, image)
            ledger.finished[stage][batch] = True
            ledger.save(if_due=True)
            bar.update(len(batch))


def tables(
    attack: Attack,
    problem: Problem,
    strongest: np.ndarray,
    numbers: np.ndarray,
    waiting: np.ndarray,
    is_patient: bool,
) -> tuple[Work, Findings]:
    """What the devices hold, one after another along the first axis.

    Args:
        numbers: `[devices, room]`: the examples of each device.
        waiting: `[devices, runs, room]`: their runs. An example's first run comes early in the
            queue, so that an easy break spares it the others.
    """
    _, runs, room = waiting.shape
    classes = problem.nearest_classes if attack.ranks_by_distance else problem.rivals
    targets = attack.targets(problem.labels, classes)[numbers].swapaxes(1, 2)
    queue, numbers = (np.arange(room), np.arange(runs)[:, None], targets), numbers.ravel()
    work = Work(
        problem.images[numbers],
        problem.labels[numbers],
        numbers.astype(np.int32),
        np.full(len(numbers), is_patient),
        strongest[numbers] if attack.continues else None,
        *(np.broadcast_to(each, waiting.shape).astype(np.int32).ravel() for each in queue),
    )
    return work, Findings(
        np.zeros_like(work.images),
        np.full(len(numbers), np.inf, np.float32),
        np.zeros(len(numbers), bool),
        np.zeros(len(numbers), bool),
        waiting.flatten(),
        np.zeros(waiting.size, bool),
        np.full(waiting.size, np.inf, np.float32),
    )


class _Block:
    """The runs of as many examples as the devices hold at once."""

    def __init__(
        self,
        attack: Attack,
        stage: int,
        problem: Problem,
        ledger: Ledger,
        examples: np.ndarray,
        room: int,
        is_patient: bool,
    ) -> None:
        self._attack, self._stage, self._problem, self._ledger = attack, stage, problem, ledger
        self._model = model = problem.model
        self._is_patient, self._refuted = is_patient, np.zeros(len(problem.images), bool)

        # Dealt like cards, so that every device gets as many. The rest of the room is padding.
        places = np.arange(room * model.mesh.size).reshape(room, -1).T
        self._numbers, self._is_real = examples[places % len(examples)], places < len(examples)
        waiting = (ledger.waiting(stage)[self._numbers] & self._is_real[..., None]).swapaxes(1, 2)
        self._queue_shape = waiting.shape
        self._work, self._findings = model.put(
            tables(attack, problem, ledger.adversarial, self._numbers, waiting, is_patient)
        )
        key = randomness.stream(jax.random.key(problem.seed), attack.name)
        threat = Threat(problem.threat.norm, np.float32(problem.threat.eps))
        rules = slots.Rules(threat, jax.random.key_data(key), np.int32(attack.length))
        self._rules = devices.place(rules, model.mesh)

        queued = waiting.sum(axis=(1, 2))
        self._first_status = Status(0 * queued, queued, 0 * queued, 0 * queued)
        self._size = model.first_size(len(examples) // model.mesh.size, queued.max(), attack.length)
        self._passes_counted = problem.passes()

    def run(self, bar: tqdm) -> np.ndarray:
        """Returns the examples whose claims did not hold at full precision."""
        # An accelerator is given the next steps before the host waits for the status of the
        # last ones, so it is never idle. On a CPU the host waits for every call anyway.
        lags, length = not devices.on_cpu(), self._attack.length
        longest = min(max(length // 2, 2) if lags else length // 200 + 1, _MOST_STEPS_BETWEEN_SYNCS)
        stride, taken, status = min(4, longest), 0, self._first_status
        end, left = self._most_steps(status), int(status.waiting.sum()) * length
        latest = self._start(), 0
        while taken < end:
            earlier = latest
            for _ in range(min(stride, end - taken)):
                taken += 1
                latest = self._step(), taken
            stride = min(3 * stride, longest)
            counts, when = earlier if lags else latest
            if when and taken < end:
                status = Status(*_fetch(counts).T)
                self._shrink(status)
                end = min(end, when + self._most_steps(status))
            bar.update(
                left - (left := int(status.waiting.sum() * length + status.steps_left.sum()))
            )
            if self._ledger.is_due():
                self._harvest()
                self._ledger.save()
        self._harvest()
        bar.update(left)
        return np.flatnonzero(self._refuted)

    def _most_steps(self, status: Status) -> int:
        """How long the slowest device may still take, which is exact if nothing more breaks."""
        waves = -(-status.waiting // self._size)
        return int((status.longest + waves * self._attack.length).max())

    def _start(self) -> jax.Array:
        count, last = self._size * self._model.mesh.size, self._attack.moves()[-1]
        shapes = slots.idle_rows(self._attack, count, self._work, self._rules)
        rows = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        logits = np.zeros((count, self._model.num_classes), np.float32)
        nothing = Answer(None, logits, *((logits[:, 0], rows.points) if last.loss else ()))
        self._rows = self._model.put(rows)
        return self._advance(len(self._attack.moves()) - 1, self._model.put(nothing))

    def _step(self) -> jax.Array:
        for number, move in enumerate(self._attack.moves()):
            counts = self._advance(number, self._ask(move))
        return counts

    def _ask(self, move: Move) -> Answer:
        rows = self._rows
        model = self._problem.sources[self._stage] if move.is_on_source else self._model
        if move.loss is None:
            return Answer(None, model.forward(rows.points))
        total = None
        for _ in range(self._attack.draws):
            logits, loss, gradient = model.gradient(
                move.loss, rows.points, rows.labels, rows.targets
            )
            total = gradient if total is None else total + gradient
        return Answer(None, logits, loss, total)

    def _advance(self, move: int, answer: Answer) -> jax.Array:
        program = slots.advance(self._attack, move, self._model.mesh, devices.on_cpu())
        self._rows, self._findings, counts = program(
            self._rows, self._findings, answer, self._work, self._rules
        )
        return counts

    def _shrink(self, status: Status) -> None:
        """Once the queue is empty and most rows are idle, moves the rest to a smaller batch."""
        size = self._model.size_for(status.busy.max(), status.longest.max(), self._size)
        if size < self._size and not status.waiting.any():
            self._size, self._rows = size, slots.shrink(size, self._model.mesh)(self._rows)

    def _harvest(self) -> None:
        """Confirms the new claims at full precision, and enters all that has been found."""
        ledger, is_real = self._ledger, self._is_real.ravel()
        found: Findings = _fetch(self._findings)
        examples = self._numbers.ravel()[is_real]
        points, margins, is_zero, is_nan = (table[is_real] for table in found[:4])
        ledger.zero_gradient[examples[is_zero]] = True
        ledger.nan_gradient[examples[is_nan]] = True

        is_claimed = margins == slots.CLAIMED
        is_new = (ledger.broken_by[examples] == STANDING) & ~self._refuted[examples]
        judged = np.flatnonzero(is_new & (margins <= 0 if self._is_patient else is_claimed))
        # A randomised model's attack has made the confirming draw itself.
        holds = np.ones(len(judged), bool)
        if not self._model.is_random:
            holds = ~self._model.is_right(points[judged], self._problem.labels[examples[judged]])
        for row in judged[holds]:
            ledger.record(self._stage, examples[row], points[row])
        self._refuted[examples[judged[~holds]]] = not self._is_patient

        finished, leads = (
            table.reshape(self._queue_shape).swapaxes(1, 2)[self._is_real][~is_claimed]
            for table in (found.is_finished, found.leads)
        )
        standing = examples[~is_claimed]
        ledger.offer(standing, points[~is_claimed], margins[~is_claimed])
        ledger.finish(self._stage, standing, finished, leads)
        spent = self._problem.passes() - self._passes_counted
        ledger.passes[self._stage, examples] += spent / len(examples)
        self._passes_counted += spent


def _fetch(values: Any) -> Any:
    """The only place where the host waits for an attack."""
    return jax.tree.map(np.array, values)
