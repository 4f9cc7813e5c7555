"""`train`: trains or resumes a run, then evaluates it."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import compilation, console, devices, files, hosts, parts, threat, tracing
from fgsm_jax.bridge import cards
from fgsm_jax.config import resolve, unused_fields
from fgsm_jax.data.dataset import Dataset, Split
from fgsm_jax.errors import InputError, RunError
from fgsm_jax.evaluation import preconditions, report, suites
from fgsm_jax.experiment import assessment, card_facts, held_out, record, results, stored, wiring
from fgsm_jax.experiment import workdir as workdirs
from fgsm_jax.models import batch_norm, transfer
from fgsm_jax.models.network import Classifier
from fgsm_jax.training import checkpoints, collapse, loop, monitor, records
from fgsm_jax.training.engine import Engine
from fgsm_jax.training.trainer import Trainer

Callback = Callable[[dict[str, Any]], object]

_LONG_ON_A_CPU = 1_000_000
"""Training images, summed over the epochs."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A finished run.

    Attributes:
        results: The content of results.json.
        history: The lines of metrics.jsonl.
        classifier: The evaluated model.
    """

    config: ConfigDict
    workdir: epath.Path
    results: dict[str, Any]
    history: list[dict[str, Any]]
    classifier: Classifier

    @property
    def clean_accuracy(self) -> float:
        return self.results["clean_accuracy"]

    @property
    def robust_accuracy(self) -> dict[str, float]:
        """By suite."""
        return self.results["robust_accuracy"]

    def figure(self) -> Any:
        """The curves of the run, as a Matplotlib figure."""
        from fgsm_jax.training import curves  # Matplotlib is slow to import.

        return curves.draw(self.history)

    def _rows(self) -> list[tuple[str, str]]:
        first, recovery = self.results["collapse_epoch"], self.results["recovery_epoch"]
        note = f"The run collapsed at epoch {first}"
        note += f" and recovered at epoch {recovery}." if recovery else ", after these weights."
        pflop = self.results["training_pflop"]
        pretraining = self.results.get("pretraining")
        parent = f", {cards.describe_pretraining(pretraining)}" if pretraining else ""
        is_past = first and "collapsed" not in self.results["warnings"]
        return [
            *results.rows(self.results),
            *([("note", note)] if is_past else []),
            *([("training", f"{pflop:.3g} PFLOP{parent}")] if pflop else []),
            ("files", str(self.workdir)),
        ]

    def __repr__(self) -> str:
        return report.text_table(self._rows())

    def _repr_html_(self) -> str:
        return report.html_table(self._rows()) + self.figure().as_html()


def train(
    config: ConfigDict,
    workdir: files.PathLike,
    *,
    data: Any = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
) -> Run:
    """Trains on every device, or resumes, then evaluates. A finished run is only read back.

    Args:
        config: From `compose` or `load_config`.
        workdir: A local folder or a `gs://` path, which belongs to this one run.
        data: Arrays to use instead of `data.name`: a mapping or tuple of `x_train`,
            `y_train`, `x_test` and `y_test`.
        callbacks: Functions that the first host calls with each new line of metrics.jsonl.
        resume: Continue the run in `workdir` although its plug-ins cannot be compared with these.
            Other runs resume without it.

    Raises:
        InputError: Before any long work, for a faulty config, data set or workdir.
        RunError: If the loss is not finite, or the disk or a device's memory is full.
    """
    devices.prepare()
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions, not {callbacks!r}.")
    path = files.absolute(workdir)
    check_settings(config, path)
    return train_and_evaluate(config, path, data, callbacks, resume)


def check_settings(config: ConfigDict, workdir: epath.Path, stated: Iterable[str] = ()) -> None:
    """Refuses fields that a new run would ignore. A run that has begun resumes with its own."""
    resolved = resolve.resolve(config)
    if not workdirs.holds_work(workdir):
        unused_fields.check_unused_fields(resolved, stated)


def train_and_evaluate(
    config: ConfigDict,
    workdir: epath.Path,
    data: Any = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    stated: Iterable[str] = (),
) -> Run:
    """As `train`, but accepts unused options, which a study sets in all of its rows.

    Args:
        stated: The fields that were given as flags, which count as set even at their defaults.
    """
    config = resolve.resolve(config)
    if config.train.norm_group and not config.train.batch_size % jax.device_count():
        batch_norm.check_groups(
            config.train.norm_group, config.train.batch_size, jax.device_count()
        )
    if config.train.batch_size % jax.device_count():
        raise InputError(
            f"train.batch_size={config.train.batch_size} cannot be split evenly over "
            f"{jax.device_count()} devices. Use a multiple of {jax.device_count()}."
        )
    devices.announce()
    compilation.enable_cache()
    if data is not None:
        config.data.name = "arrays"
    parent = stored.open_named(config.model.init_from) if config.model.init_from else None
    initial = parent.classifier if parent else None
    if initial is not None:
        architecture = wiring.get_architecture(initial.network)
        if not workdirs.holds_work(workdir):
            unused_fields.check_architecture(config, architecture, stated)
        config = resolve.resolve(config, architecture)
        console.say(f"Fine-tuning {config.model.init_from}.")
        stored.announce_origin(initial, "Fine-tuning")
    dataset = wiring.load_data(config, data, class_names=_get_class_order(workdir, parent))
    config = wiring.settled(config, dataset.suited)
    images = held_out.select(config, dataset)
    begun = initial and transfer.adapted(initial, *dataset.outline[:2], config.seed)
    trainer = wiring.make_trainer(config, dataset, begun.network if begun else None)
    pretraining = card_facts.get_total_compute(parent.card_facts()) if parent else None
    run = record.make(config, dataset, trainer, initial, pretraining)
    held_out.check_unseen(run["data"]["held_out"], config, dataset)

    with workdirs.claim(workdir, run, resume):
        finished = _read_finished(config, workdir, trainer)
        if finished is None:
            checkpoints.check_path(workdir)
            _check_evaluation(config, trainer, images.split)
            _announce(config, trainer)
            with devices.explaining_failures("train.batch_size or model.width"):
                training = _loop(config, workdir, trainer, dataset, callbacks)
                training.run(begun.variables if begun else None)
            finished = stored.read_checkpoint(workdir, trainer.network, config.eval.checkpoint)
        history = finished.progress.history
        if hosts.is_first():
            records.repair(workdir, history)
        earlier = results.read(workdir, config.eval) or {}
        assessor = assessment.Assessor(finished, images, config, workdir, resume=resume)
        view = assessor.view(config.eps, config.eval.suites)
        outcome = {
            **results.add_recorded_suites(workdir, view),
            "epochs": len(history),
            **_count_compute(trainer, len(history), earlier, pretraining),
            "best_epoch": collapse.best_epoch(history),
            "collapse_epoch": collapse.first_epoch(history),
            "recovery_epoch": collapse.recovery_epoch(history),
        }
        if hosts.is_first():
            results.write(workdir, outcome)
    return Run(config, workdir, outcome, history, finished.classifier)


def _get_class_order(workdir: epath.Path, parent: stored.Stored | None) -> Sequence[str] | None:
    """A run keeps its own order of classes, and a new one takes that of the head that it keeps."""
    if workdirs.holds_work(workdir) and (workdir / record.NAME).exists():
        return record.get_class_order(record.read(workdir))
    if parent and parent.record:
        return record.get_class_order(parent.record)
    return (parent.origin.class_names or None) if parent else None


def _check_evaluation(config: ConfigDict, trainer: Trainer, split: Split) -> None:
    """Refuses, before training, a network that the final evaluation would refuse."""
    network, names = trainer.network, config.eval.suites
    if config.eval.allow_masked_gradients or not names:
        return
    if network.architecture and "rand" not in names:
        return
    untrained = Classifier(network, jax.jit(network.init)(jax.random.key(0)))
    preconditions.check_untrained(untrained, list(map(suites.stages, names)), split, trainer.threat)


def _count_compute(
    trainer: Trainer, epochs: int, earlier: results.Results, pretraining: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`training_pflop` is None if a part's arithmetic is in a loop of unknown length."""
    compute = {"pretraining": pretraining} if pretraining else {}
    is_counted = earlier.get("epochs") == epochs and earlier.get("pretraining") == pretraining
    if is_counted and "training_pflop" in earlier:
        return {"training_pflop": earlier["training_pflop"], **compute}
    step_operations = tracing.operations(trainer.trace()[0], turns=math.inf)
    pflop = step_operations * trainer.steps_per_epoch * epochs / 1e15
    pflop += pretraining["pflop"] if pretraining else 0
    return {"training_pflop": pflop if math.isfinite(pflop) else None, **compute}


def _read_finished(
    config: ConfigDict, workdir: epath.Path, trainer: Trainer
) -> stored.Stored | None:
    folder = workdir / "checkpoints"
    try:
        steps = checkpoints.saved_steps(folder)
        if steps and loop.is_finished(
            checkpoints.read_progress(folder, steps[-1]),
            config.train.epochs,
            config.monitor.stop_on_collapse,
        ):
            console.say("Training is already finished.")
            return stored.read_checkpoint(workdir, trainer.network, config.eval.checkpoint)
    except RunError:
        pass  # The loop reports the damage, and goes back to the checkpoint before.
    return None


def _announce(config: ConfigDict, trainer: Trainer) -> None:
    shapes = Classifier(trainer.network, trainer.network.shapes)
    method, attack = config.method, f"the {parts.name_of(config.method.attack)} attack"
    if method.attack == "none":
        attack = "no attack"
    elif not parts.is_plugin(method.attack):
        attack += f" in steps of {threat.format_radius(resolve.step_size(config))}"
    augmentation = "with random crop and flip" if config.data.augment else "without augmentation"
    if isinstance(config.data.augment, tuple):
        augmentation = f"augmented by {' and '.join(map(parts.name_of, config.data.augment))}"
    if trainer.extra_rows:
        augmentation += f", with {trainer.extra_rows} extra images in each batch"
    console.say(
        f"Training {shapes.num_parameters:,} parameters in {trainer.network.precision} on "
        f"{trainer.num_examples:,} images, "
        f"{augmentation}, for {trainer.epochs} epochs, at {trainer.threat} with {attack}."
    )
    if devices.on_cpu() and trainer.num_examples * trainer.epochs >= _LONG_ON_A_CPU:
        console.say(
            "Warning: no GPU or TPU was found, and a full recipe takes hours or days on a CPU. "
            "Lower train.epochs, data.train_size and model.width, or install jax for your device."
        )


def _loop(
    config: ConfigDict,
    workdir: epath.Path,
    trainer: Trainer,
    dataset: Dataset,
    callbacks: Sequence[Callback],
) -> loop.Loop:
    mesh = devices.mesh_of()
    engine = Engine(trainer, dataset, mesh, seed=config.seed, stream=config.data.stream)
    watcher = None
    if config.monitor.size:
        watcher = monitor.Monitor(
            dataset.validation or dataset.train,
            "validation" if dataset.validation else "training",
            config.monitor.size,
            mesh,
            threat=trainer.threat,
            batch_size=trainer.batch_size,
        )
    seconds, stops = config.train.checkpoint_seconds, config.monitor.stop_on_collapse
    return loop.Loop(engine, watcher, workdir, seconds, stops, callbacks)
