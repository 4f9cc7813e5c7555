"""`evaluate`: each attack in turn, on the examples that the earlier ones left standing."""

import contextlib
import dataclasses
import functools
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fgsm_jax import arrays, compilation, devices, files, hosts, scratch, threat, tracing
from fgsm_jax.errors import InputError, blaming
from fgsm_jax.evaluation import (
    attack,
    checks,
    forecast,
    frameworks,
    losses,
    preconditions,
    scheduler,
    suites,
    target_ranking,
    versions,
)
from fgsm_jax.evaluation.ledger import STANDING, WRONG_WHEN_CLEAN, Ledger
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.evaluation.pgd import PGD
from fgsm_jax.evaluation.report import Report
from fgsm_jax.evaluation.scheduler import Problem
from fgsm_jax.evaluation.transfer import Transfer
from fgsm_jax.models import readings, verification
from fgsm_jax.models.network import Classifier

_DRAWS_FOR_THE_MEAN = 20


def evaluate(
    classifier: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    suite: suites.Suite = "autoattack",
    seed: int = 0,
    batch_size: int | None = None,
    progress_dir: files.PathLike | None = None,
    accept_misfit: bool = False,
    allow_masked_gradients: bool = False,
) -> Report:
    """Measures the clean and robust accuracy of a model, on every device.

    Args:
        classifier: A JAX function, an NNX module or a `torch.nn.Module`, from images in [0, 1]
            to logits.
        images: `[count, height, width, channels]`, as uint8 or floats in [0, 1]. A PyTorch
            model also takes `[count, channels, height, width]`, and the report keeps the layout.
            Without `labels`: a Dataset, a DataLoader or any iterable of `(images, labels)`.
        labels: A class for each image.
        eps: The radius on the pixel scale. The default is `8 / 255` for L-infinity. L2 has no
            default, and `0.5` is usual for CIFAR.
        norm: `"linf"` or `"l2"`.
        suite: `"race"`, `"autoattack"`, `"apgd"`, `"pgd-STEPS-RESTARTS"`, `"cw"`, `"fgsm"` or
            `"rand"`; one of `"apgd-ce"`, `"apgd-t"`, `"fab-t"` and `"square"`; an attack such as
            `fgsm_jax.PGD(steps=20)` or `fgsm_jax.Transfer(source=other)`; or a list of these.
        seed: Of the random starts.
        batch_size: The most images in one pass of this host. By default it suits the devices.
        progress_dir: Where to keep finished work, so that the same call resumes. The code of a
            PyTorch module cannot be compared, so use a new directory after editing it.
        accept_misfit: Score an imported checkpoint even if its batch-norm statistics do not fit
            these images, as can happen on shifted data. The report records the misfit.
        allow_masked_gradients: Score a model that is refused by default, because its gradients
            are unusable or its randomness does not match the suite. The report records this.

    Returns:
        The per-example worst case over the attacks, with the adversarial images.

    Raises:
        InputError: Before any attack runs, for unusable arguments or a model that the attacks
            would make look more robust than it is.
    """
    devices.prepare()
    ball = threat.parse_with_default(norm, eps)
    attacks = suites.stages(suite)
    images, labels, is_nchw = frameworks.examples(classifier, images, labels)
    _check_arguments(classifier, attacks, seed, batch_size)
    compilation.enable_cache()
    settings: dict[str, Any] = {
        "suite": suites.name(attacks),
        "allow_masked_gradients": bool(allow_masked_gradients),
    }
    found: dict[str, str] = {}
    if isinstance(classifier, Classifier):
        classifier = verification.verified(classifier, images, labels, accept_misfit)
        found |= classifier.origin.warnings()
        if classifier.origin.reading:
            settings["reading"] = readings.describe(classifier)

    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.explaining_failures("eval.batch_size (batch_size in Python)"))
        stack.enter_context(scratch.reused())
        options: dict[str, Any] = {
            "seed": seed,
            "batch_size": batch_size,
            "is_random": suites.is_rand(attacks),
        }
        model = stack.enter_context(frameworks.open_model(classifier, images, labels, **options))
        arrays.check_label_range(labels, model.num_classes)
        for external in (each for each in attacks if isinstance(each, attack.External)):
            external.check_problem(images.shape[1:], model.num_classes, ball.norm)
        # Hosts can round differently. They rank by the first's logits, and an error on any counts.
        host_outputs = hosts.gather(model.logits(images))
        clean = arrays.is_right(host_outputs, labels).all(axis=0)
        logits = preconditions.convert_probabilities(model, host_outputs[0])
        attacks = suites.add_margin_runs(
            attacks, checks.is_flat(logits), checks.is_saturated(logits[clean])
        )
        sources = _open_sources(stack, attacks, model, images, labels)
        violations = _find_violations(model, sources, attacks, images, labels, logits, ball)
        if not allow_masked_gradients:
            preconditions.refuse_violations(violations)
        found |= checks.of_settings(attacks, ball, model.num_classes)
        found |= checks.check_outputs(model, logits) | violations
        _warn(found)

        # Compiled programs are kept by attack, and must not keep a source's weights alive.
        attacks = [
            dataclasses.replace(each, source=None) if isinstance(each, Transfer) else each
            for each in attacks
        ]
        attack_settings = suites.settings(attacks, ball.eps, model.num_classes)
        settings |= {
            "attacks": attack_settings,
            "attacks_version": versions.get_versions(attack_settings),
            "seed": int(seed),
            "attacked_outputs": "log-probabilities" if model.min_probability else "logits",
            "model_precision": getattr(classifier, "precision", None),
            "verdict_precision": model.precision,
            "devices": model.describe_devices(),
        }
        if sources:
            settings["sources"] = [source.digest() for source in sources.values()]
        # Within a ball of no size there is nothing to search.
        searches = attacks if ball.eps else []
        ledger = Ledger(images, clean, ball, [each.runs(model.num_classes) for each in searches])
        by_logit = target_ranking.rank_by_logit(logits, labels)[:, : target_ranking.MAX_TARGETS]
        problem = Problem(model, sources, images, labels, by_logit, by_logit, ball, seed)
        loss_digests = _trace_user_losses(attacks, logits, labels)
        is_reusable = True
        if progress_dir is not None:
            identity, is_reusable = _identify_problem(problem, settings, logits, loss_digests)
            version = files.digest(settings["attacks_version"])
            ledger.keep_in(files.absolute(progress_dir), version, identity)
        forecast.announce(searches, model, images, ledger)
        if any(getattr(each, "ranks_by_distance", False) for each in searches):
            indices = ledger.own_examples[clean[ledger.own_examples]]
            nearest = target_ranking.rank_by_distance(
                model, images, labels, logits, indices, ball, seed
            )
            problem = dataclasses.replace(problem, nearest_classes=nearest)

        passes_before = problem.passes()
        _search(searches, problem, ledger, logits, bool(violations))
        in_search = problem.passes() - passes_before
        attacked_logits = _confirm_survivors(model, ledger, labels)
        rounded = model.is_right(np.round(ledger.adversarial * 255) / np.float32(255), labels)
        mean_accuracy = _mean_accuracy(model, ledger.adversarial, labels)
        other_passes = hosts.gather(problem.passes() - in_search).sum()
        if not is_reusable:
            ledger.delete_progress()

    robust, spent = ledger.robust(), ledger.passes.sum(axis=1, dtype=float)
    outcome = checks.of_outcome(attacks, ledger)
    _warn(outcome)
    names = _reported(attacks, ledger)
    layout = (0, 3, 1, 2) if is_nchw else (0, 1, 2, 3)
    return Report(
        images=images.transpose(layout),
        labels=labels,
        clean=clean,
        robust=robust,
        adversarial=ledger.adversarial.transpose(layout),
        predictions=logits.argmax(axis=1),
        adversarial_predictions=attacked_logits.argmax(axis=1),
        eps=ball.eps,
        norm=ball.norm,
        accuracy_after={
            name: float((robust | (ledger.broken_by > stage)).mean())
            for stage, name in names.items()
        },
        passes=round(spent.sum() + other_passes),
        passes_after={name: round(spent[: stage + 1].sum()) for stage, name in names.items()},
        rounded_accuracy=float(rounded.mean()),
        mean_accuracy=mean_accuracy,
        non_finite=int((~np.isfinite(logits).all(axis=1)).sum()),
        warnings=found | outcome,
        settings=settings,
        channels_first=is_nchw,
    )


def _check_arguments(
    classifier: Any, attacks: Sequence[suites.Stage], seed: Any, batch_size: Any
) -> None:
    if not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32):
        raise InputError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
    if batch_size is not None and not (
        isinstance(batch_size, numbers.Integral) and int(batch_size) > 0
    ):
        raise InputError(f"batch_size must be a positive whole number, not {batch_size!r}.")
    if any(isinstance(each, attack.External) and each.model is not classifier for each in attacks):
        raise InputError("This suite was made for another model. Make one for this model.")


def _open_sources(
    stack: contextlib.ExitStack,
    attacks: Sequence[suites.Stage],
    model: AttackedModel,
    images: np.ndarray,
    labels: np.ndarray,
) -> dict[int, AttackedModel]:
    """The models that transfer attacks take their gradients from, by stage."""
    sources = {}
    for stage, each in enumerate(attacks):
        if isinstance(each, Transfer):
            source = each.source
            if isinstance(source, Classifier):
                source = verification.verified(source, images, labels)
                _check_class_order(source, model.function)
            source = stack.enter_context(frameworks.open_model(source, images, labels, model.mesh))
            if source.num_classes != model.num_classes:
                raise InputError(
                    f"The source of the transfer attack has {source.num_classes} classes, and the "
                    f"model under attack has {model.num_classes}."
                )
            sources[stage] = source
    return sources


def _check_class_order(source: Classifier, target: Any) -> None:
    names = source.origin.class_names
    target_names = target.origin.class_names if isinstance(target, Classifier) else ()
    if names != target_names and sorted(names) == sorted(target_names):
        raise InputError(
            "The source of the transfer attack has the model's classes in another order "
            "(see origin.class_names), so its gradients would aim at the wrong classes."
        )


def _find_violations(
    model: AttackedModel,
    sources: Mapping[int, AttackedModel],
    attacks: Sequence[suites.Stage],
    images: np.ndarray,
    labels: np.ndarray,
    logits: np.ndarray,
    ball: threat.Threat,
) -> dict[str, str]:
    """The assumptions of the attacks that the model or a transfer source does not meet."""
    violations = preconditions.check_determinism(model, images)
    gradient_attacks = suites.select_gradient_attacks(attacks)
    violations |= preconditions.check_gradients(
        model, gradient_attacks, images, labels, logits, ball
    )
    for stage, source in sources.items():
        source_logits = preconditions.convert_probabilities(source, source.logits(images))
        violations |= preconditions.check_gradients(
            source, [attacks[stage]], images, labels, source_logits, ball, "The transfer source"
        )
    return violations


def _identify_problem(
    problem: Problem, settings: dict[str, Any], logits: np.ndarray, loss_digests: list[str | None]
) -> tuple[dict[str, Any], bool]:
    """Returns all that saved progress must agree with, and whether that is an exact key."""
    models = problem.model, *problem.sources.values()
    keys = [model.compute_exact_key() for model in models]
    identity: dict[str, Any] = {
        "weights": files.digest([model.digest() for model in models]),
        "model code": files.digest(keys),
        "data": files.digest(problem.images, problem.labels),
        "eps": repr(problem.threat),
        "attacks or seed": files.digest(settings["attacks"], settings["seed"]),
        "losses": files.digest(loss_digests),
    }
    if None in keys and not problem.model.is_random:
        identity["logits"] = logits
    return identity, None not in (*keys, *loss_digests)


def _search(
    attacks: Sequence[suites.Stage],
    problem: Problem,
    ledger: Ledger,
    logits: np.ndarray,
    has_violations: bool,
) -> None:
    is_suspect = hosts.gather(has_violations).any()
    own = np.take_along_axis(logits, problem.labels[:, None], axis=1)
    # The margin is the lead over the first rival.
    lanes = np.hstack([problem.rivals[:, :1], problem.nearest_classes])
    clean_leads = own - np.take_along_axis(logits, lanes, axis=1)
    for stage, each in enumerate(attacks):
        if isinstance(each, attack.Attack):
            history = attack.History(
                norm=problem.threat.norm,
                attacks=attacks[:stage],
                standing=(ledger.broken_by == STANDING) | (ledger.broken_by >= stage),
                attacked=int((ledger.broken_by != WRONG_WHEN_CLEAN).sum()),
                clean_leads=clean_leads,
                leads=ledger.leads[:stage],
                breaks=[int((ledger.broken_by == earlier).sum()) for earlier in range(stage)],
                is_suspect=is_suspect | ledger.nan_gradient,
                has_no_gradient=ledger.zero_gradient,
            )
            ledger.finish(stage, slice(None), np.logical_not(each.chosen(history)))
        try:
            scheduler.run(each, stage, problem, ledger)
        finally:
            ledger.save()
        ledger.merge_hosts()


def _reported(attacks: Sequence[suites.Stage], ledger: Ledger) -> dict[int, str]:
    """A name of its own for each stage, but for the optional ones that were not needed."""
    names = [stage.name for stage in attacks]
    return {
        stage: f"{name} ({stage + 1})" if name in names[:stage] else name
        for stage, name in enumerate(names)
        if not getattr(attacks[stage], "is_optional", False)
        or ledger.passes[stage : stage + 1].any()
    }


def _trace_user_losses(
    attacks: list[suites.Stage], logits: np.ndarray, labels: np.ndarray
) -> list[str | None]:
    """Returns a hash of each loss that the user wrote, with its gradient. It must be usable."""
    digests = []
    for each in attacks:
        if isinstance(each, PGD) and callable(each.loss):
            with blaming("PGD's loss", "It takes logits and labels."):
                with_slope = functools.partial(losses.with_slope, each.objective)
                digests.append(tracing.digest(with_slope, logits, labels, labels))
    return digests


def _confirm_survivors(model: AttackedModel, ledger: Ledger, labels: np.ndarray) -> np.ndarray:
    """Scores the returned images at full precision, which may break one that the search did not."""
    logits = model.logits(ledger.adversarial)
    stages = [stage for stage, leads in enumerate(ledger.leads) if (leads < np.inf).any()]
    if ledger.finished and not model.is_random:
        is_right = hosts.gather(arrays.is_right(logits, labels)).all(axis=0)
        for example in np.flatnonzero(~is_right):
            last = max(stages, default=len(ledger.finished) - 1)
            ledger.record(last, int(example), ledger.adversarial[example])
    return logits


def _mean_accuracy(model: AttackedModel, points: np.ndarray, labels: np.ndarray) -> float | None:
    if not model.is_random:
        return None
    return float(np.mean([model.is_right(points, labels) for _ in range(_DRAWS_FOR_THE_MEAN)]))


def _warn(found: dict[str, str]) -> None:
    for message in found.values():
        warnings.warn(message, checks.RobustnessWarning, stacklevel=3)
