"""Evaluation, compilation included, beside torchattacks and the official AutoAttack."""

import pathlib
import tempfile
import warnings
from typing import Any

import jax
import numpy as np

import fgsm_jax
from benchmarks import harness, reference_models
from fgsm_jax import arrays


def _problem(
    model: str, count: int, data_dir: str | None, references: str | None
) -> tuple[Any, ...]:
    """A JAX model, a maker of its PyTorch twin, images, labels and eps.

    `model` is a reference model's name, a workdir or an export.
    """
    if model in reference_models.NAMES:
        found = reference_models.load(model, pathlib.Path(references), data_dir)
        images, labels = found.images[:count], found.labels[:count]
        return found.jax_model, found.torch_model, arrays.unit_floats(images), labels, found.eps

    def twin(device: str) -> Any:
        import torch

        from fgsm_jax.bridge import official

        return (
            official.twin(classifier)
            .requires_grad_(False)
            .to(device, memory_format=torch.channels_last)
        )

    classifier = fgsm_jax.load(model)
    images, labels = fgsm_jax.load_data(
        fgsm_jax.override(fgsm_jax.compose(), {"data.dir": data_dir})
    ).test
    return classifier, twin, arrays.unit_floats(images[:count]), labels[:count], 8 / 255


def ours(suite: str, **problem: Any) -> dict[str, Any]:
    warnings.simplefilter("ignore", fgsm_jax.RobustnessWarning)
    classifier, _, images, labels, eps = _problem(**problem)
    reports = []
    seconds = harness.seconds(
        lambda: reports.append(fgsm_jax.evaluate(classifier, images, labels, eps=eps, suite=suite))
    )
    return {"seconds": seconds, "robust": int(reports[0].robust.sum())}


def pytorch(suite: str, **problem: Any) -> dict[str, Any]:
    """Given its best chance: frozen weights and channels_last."""
    import torch

    from benchmarks import peers

    jax.config.update("jax_platforms", "cpu")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    _, twin, images, labels, eps = _problem(**problem)
    model, found = twin(device), []
    x, y = (
        torch.tensor(images, device=device).permute(0, 3, 1, 2),
        torch.tensor(labels, device=device).long(),
    )

    if suite.startswith("pgd"):
        import torchattacks

        steps, restarts = map(int, suite.split("-")[1:])
        attack = torchattacks.MultiAttack([torchattacks.PGD(model, eps, eps / 4, steps)] * restarts)
        seconds = harness.seconds(lambda: found.extend(map(attack, x.split(250), y.split(250))))
    else:
        adversary = peers.AutoAttack(
            lambda v: model(v.contiguous(memory_format=torch.channels_last)),
            eps=eps,
            seed=0,
            device=device,
        )
        if suite != "autoattack":
            adversary.attacks_to_run = [suite]
        seconds = harness.seconds(
            lambda: found.append(adversary.run_standard_evaluation(x.contiguous(), y))
        )
    robust = (model(torch.cat(found)).argmax(1) == y) & (model(x).argmax(1) == y)
    return {"seconds": seconds, "robust": int(robust.sum())}


def compare(suite: str, **problem: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as empty_cache:
        mine = harness.isolated(ours, {"XDG_CACHE_HOME": empty_cache}, suite=suite, **problem)
    return {
        "ours": mine,
        "tuned": harness.isolated(pytorch, harness.KEEP_MEMORY, suite=suite, **problem),
    }


def verdicts(
    name: str, data_dir: str | None, references: str, count: int | None = None
) -> dict[str, Any]:
    """How many images each attack alone leaves right, here and by the official code's seeds."""
    warnings.simplefilter("ignore", fgsm_jax.RobustnessWarning)
    model = reference_models.load(name, pathlib.Path(references), data_dir)
    images, labels = model.images[model.rows][:count], model.labels[model.rows][:count]
    robust = {
        attack: fgsm_jax.evaluate(
            model.jax_model, images, labels, eps=model.eps, suite=attack
        ).robust
        for attack in model.verdicts.keys() - {"autoattack"}
    }
    # An example's runs do not depend on the other examples, so the suite is the worst case.
    robust["autoattack"] = np.logical_and.reduce(list(robust.values()))
    return {
        attack: {
            "ours": int(robust[attack].sum()),
            "official": official[:, :count].sum(axis=1).tolist(),
        }
        for attack, official in model.verdicts.items()
    }
