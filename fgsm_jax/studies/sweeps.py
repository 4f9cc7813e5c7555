"""Runs the unfinished runs of a study, or of one shard of it."""

import contextlib
import dataclasses
import itertools
import traceback

import jax
from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import console
from fgsm_jax.data import sources
from fgsm_jax.data.dataset import Dataset
from fgsm_jax.errors import InputError, RunError, unknown
from fgsm_jax.experiment import results, run, wiring, workdir
from fgsm_jax.studies import catalogue, costs, outcomes
from fgsm_jax.studies.study import Study
from fgsm_jax.training import monitor


@dataclasses.dataclass(frozen=True)
class Job:
    label: str
    workdir: epath.Path
    config: ConfigDict
    outcome: outcomes.Outcome
    is_verified: bool = True

    @property
    def is_done(self) -> bool:
        found = self.outcome.results
        if found is None or not workdir.has_checkpoints(self.workdir):
            return found is not None
        # Users' own files can change, so only `train` can tell whether such a run is done.
        own_files = self.config.model.init_from or self.config.data.extra
        is_built_in = self.config.data.name in sources.NAMES and not own_files
        is_current = self.is_verified and results.is_current(found)
        return is_built_in and is_current and not self.outcome.needs_repair


def plan(study: Study, root: epath.Path) -> list[Job]:
    """Each distinct run once, a whole seed before the next."""
    jobs: dict[str, Job] = {}
    for one_seed in itertools.zip_longest(*catalogue.find(study, root)):
        for entry in filter(None, one_seed):
            config, path = entry.config, entry.workdir or catalogue.choose_new_workdir(entry, root)
            label = f"{entry.row.label}, seed {config.seed}"
            job = Job(label, path, config, outcomes.read(entry.workdir, config), entry.is_verified)
            if (first := jobs.setdefault(path.name, job)).config.eval != config.eval:
                raise InputError(
                    f"{first.label} and {label} are one run, which cannot have two sets of eval "
                    "fields. Use the evaluate command for the second."
                )
    return list(jobs.values())


def sweep(
    study: Study,
    root: epath.Path,
    *,
    shard: tuple[int, int] = (0, 1),
    plan_only: bool = False,
    resume: bool = False,
) -> None:
    """Shows the plan, then works through it. A failed run does not stop the others.

    Args:
        study: What to run.
        root: The folder of the workdirs. Studies with one root share their runs.
        shard: An index and a count. Each run belongs to one shard, whatever has finished.
        plan_only: Stop after the plan.
        resume: Continue runs whose plug-ins cannot be compared with the study's.

    Raises:
        RunError: At the end, naming the runs that failed.
    """
    everything = plan(study, root)
    _check_curve(study)
    jobs = everything[shard[0] :: shard[1]]
    waiting = [job for job in jobs if not job.is_done]
    console.say(f"{study.title}: {len(jobs)} runs, of which {len(waiting)} are not finished.")
    for job in jobs:
        console.say(f"  {job.outcome.status:<10}  {job.label}  ({job.workdir.name})")
    if waiting:
        console.say(_estimate(everything, waiting))

    failures = []
    for number, job in enumerate([] if plan_only else waiting, start=1):
        console.say(f"\nRun {number} of {len(waiting)}: {job.label}")
        try:
            console.say(repr(run.train_and_evaluate(job.config, job.workdir, resume=resume)))
        except Exception as error:  # One run's fault, even a plug-in's bug, must not end the rest.
            is_explained = isinstance(error, InputError | RunError)
            console.say(f"Failed: {error}" if is_explained else traceback.format_exc())
            failures.append(f"\n  {job.label}: {error}")
        # Each run compiles its own programs, which would pile up.
        jax.clear_caches()
    if failures:
        raise RunError(f"{len(failures)} of {len(waiting)} runs failed:{''.join(failures)}")


def _check_curve(study: Study) -> None:
    """Refuses a curve that no run will log. What parts log is read from a trace of their step."""
    logged = ["loss", "train_seconds", *monitor.METRICS]
    for row in study.rows:
        if study.curve is None or study.curve in logged:
            return
        config = study.configs(row)[0]
        with contextlib.suppress(InputError):  # That run will fail with its own message.
            logged += costs.trainer_of(config, wiring.load_data(config)).trace()[1]
    if study.curve not in logged:
        raise unknown("curve", study.curve, dict.fromkeys(logged))


def _estimate(everything: list[Job], waiting: list[Job]) -> str:
    loaded: dict[str, Dataset] = {}

    counted: dict[str, tuple[float, float]] = {}

    def operations(job: Job) -> tuple[float, float]:
        data, row = repr(job.config.data.to_dict()), job.label.rpartition(",")[0]
        if data not in loaded:
            loaded[data] = wiring.load_data(job.config)
        # Counting traces the step, and a row's seeds share it.
        if row not in counted:
            counted[row] = costs.operations(job.config, loaded[data])
        return counted[row]

    try:
        work = [(job, *operations(job)) for job in waiting]
        timed = [(operations(job)[0], job.outcome) for job in everything if job.is_done]
    except Exception as error:  # A faulty plug-in fails its own run, and not the plan.
        return f"No time estimate: {error}"
    seconds = sum(outcome.epoch_seconds * len(outcome.history) for _, outcome in timed)
    rate = sum(count for count, _ in timed) / seconds if seconds else costs.guess_rate()
    training = sum(
        count * (1 - len(job.outcome.history) / job.config.train.epochs) for job, count, _ in work
    )
    evaluation = sum(count for _, _, count in work)
    basis = "the finished runs" if seconds else "this device's matrix products"
    return (
        f"Rough estimate, from the speed of {basis}: {console.duration(training / rate)} of "
        f"training ({training / 1e15:.3g} PFLOP) and {console.duration(evaluation / rate)} of "
        f"evaluation ({evaluation / 1e15:.3g} PFLOP), besides compilation."
    )
