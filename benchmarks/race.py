"""Survivors, passes and seconds of `race` and of the official AutoAttack, case by case.

    python -m benchmarks.race --data-dir=DATA --references=REFERENCES resnet2b-2 nuat
    python -m benchmarks.race --report

Passes are counted at the model, padding included. A forward and a backward pass are one each.
"""

import argparse
import json
import os
import pathlib
import tempfile
import time
import warnings
from typing import Any

import torch

import fgsm_jax
from benchmarks import harness, peers, race_cases, race_report
from benchmarks.race_cases import CASES, DEVICE, Case, Problem

RESULTS = harness.ROOT / "results/race"


class Counted(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, 0

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.model(images)
        self._count(logits)
        if logits.requires_grad:
            logits.register_hook(self._count)
        return logits

    def _count(self, rows: torch.Tensor) -> None:
        self.passes += len(rows)


def official(case: Case, problem: Problem, seed: int) -> dict[str, Any]:
    """The standard suite, one attack at a time so that its progress shows."""
    model = Counted(problem.torch_model)
    x = torch.tensor(problem.images, device=DEVICE).permute(0, 3, 1, 2).contiguous()
    y = torch.tensor(problem.labels, device=DEVICE).long()
    eps = fgsm_jax.Threat.parse(case.norm, case.eps).eps
    adversary = peers.AutoAttack(
        model, norm=case.norm.capitalize(), eps=eps, seed=seed, device=DEVICE
    )
    curve, points = [], x
    for attack in [*adversary.attacks_to_run, None]:
        with torch.no_grad():
            right = problem.torch_model(points).argmax(1) == y
        x, y = x[right], y[right]
        curve.append((model.passes, len(y)))
        if attack is None or not len(y):
            return {"curve": curve}
        adversary.attacks_to_run = [attack]
        points = adversary.run_standard_evaluation(x, y)


def ours(case: Case, problem: Problem, suite: str, in_pytorch: bool) -> dict[str, Any]:
    model = Counted(problem.torch_model).eval() if in_pytorch else problem.jax_model
    report = fgsm_jax.evaluate(
        model,
        *problem[2:],
        eps=case.eps,
        norm=case.norm,
        suite=suite,
        allow_masked_gradients=bool(case.levels),
    )
    curve = [(0, int(report.clean.sum()))] + [
        (report.passes_after[name], round(share * report.count))
        for name, share in report.accuracy_after.items()
    ]
    curve.append((model.passes if in_pytorch else report.passes, int(report.robust.sum())))
    return {"curve": curve, "warnings": sorted(report.warnings)}


def measure(name: str, side: str, data_dir: str, references: str) -> dict[str, Any]:
    """`side` is `official-SEED`, a suite's name, or that followed by `-torch`."""
    warnings.simplefilter("ignore", fgsm_jax.RobustnessWarning)
    case = CASES[name]
    problem = race_cases.load(case, pathlib.Path(data_dir), pathlib.Path(references))
    suite, _, variant = side.partition("-")
    began = time.perf_counter()
    if suite == "official":
        row = official(case, problem, int(variant))
    else:
        row = ours(case, problem, suite, variant == "torch")
    return row | {"seconds": round(time.perf_counter() - began, 1), "cores": _cores()}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--sides", default="official-0,race,race-torch")
    parser.add_argument("--data-dir", help="holds CIFAR-10 and cifar100-subset.npz")
    parser.add_argument("--references", help="the folder of the two reference models")
    parser.add_argument("--report", action="store_true", help="only write the table and the plot")
    flags = parser.parse_args()
    folders = {"data_dir": flags.data_dir, "references": flags.references}
    for name in [] if flags.report else flags.cases or CASES:
        for side in flags.sides.split(","):
            with tempfile.TemporaryDirectory() as empty_cache:
                environment = harness.KEEP_MEMORY | {"XDG_CACHE_HOME": empty_cache}
                row = harness.isolated(measure, environment, name=name, side=side, **folders)
            print(name, side, json.dumps(row), flush=True)
            path = RESULTS / f"{name}.json"
            rows = json.loads(path.read_text()) if path.exists() else {}
            RESULTS.mkdir(exist_ok=True)
            path.write_text(json.dumps(rows | {side: row}, sort_keys=True) + "\n")
    race_report.write(RESULTS)


if __name__ == "__main__":
    main()
