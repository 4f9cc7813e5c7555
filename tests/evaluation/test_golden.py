"""Pins each attack's points to its version, so that no change of results goes unversioned.

After a deliberate change, increment the attack's entry in `versions.VERSIONS` and run
`python -m tests.evaluation.test_golden`.
"""

import dataclasses
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fgsm_jax import PGD, Threat, Transfer, evaluate
from fgsm_jax.evaluation import race, suites, target_ranking, versions
from fgsm_jax.evaluation.apgd import APGD
from fgsm_jax.evaluation.fab import FAB
from fgsm_jax.evaluation.jax_model import JaxModel
from fgsm_jax.evaluation.randomized import AveragedAPGD
from fgsm_jax.evaluation.square import Square
from tests.support import linear_problem

pytestmark = pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")

GOLDEN_FILE = pathlib.Path(__file__).with_name("golden.json")
LINEAR, IMAGES, LABELS, _ = linear_problem(8, classes=30)


def compute_logits(x):
    return LINEAR(x + 0.02 * jnp.sin(20 * x))


def compute_noisy_logits(x, key):
    """The noise shifts all logits alike, so the iterates do not depend on the devices' keys."""
    return compute_logits(x) + 0.1 * jax.random.normal(key, (len(x), 1))


# Short runs, since rounding differences between processors grow with every step.
ATTACKS = {
    "fgsm": "fgsm",
    "pgd": [PGD(4, 2), PGD(4, 1, loss="margin")],
    "apgd-ce": APGD(steps=6),
    "apgd-t": APGD(targeted=True, steps=3),
    "fab": FAB(3),
    "square": Square(20),
    "transfer": Transfer(steps=4, source=LINEAR),
    "eot": AveragedAPGD(steps=2),
    "race": [race.Round(1, steps=2), race.Round(2, steps=4, quota=1.5)],
}
CASES = [f"{name} {norm}" for name in ATTACKS for norm in ("linf", "l2")]


def measure_case(case):
    name, norm = case.split()
    model = compute_noisy_logits if name == "eot" else compute_logits
    eps = 0.004 if norm == "linf" else 0.03
    report = evaluate(model, IMAGES, LABELS, eps=eps, norm=norm, suite=ATTACKS[name])
    # Which run breaks an example first depends on the batch size, so only survivors are compared.
    changes = (report.adversarial - IMAGES).reshape(len(IMAGES), -1)[report.robust] / eps
    return {
        "versions": report.settings["attacks_version"],
        "robust": report.robust.tolist(),
        "projections": (changes @ np.cos(np.arange(changes.shape[1]))).round(4).tolist(),
    }


def rank_targets():
    function, images, labels, _ = linear_problem(8, classes=60)
    model, threat = JaxModel(function, images, labels), Threat("linf", 0.004)
    problem = images, labels, model.logits(images), np.arange(2)
    return target_ranking.rank_by_distance(model, *problem, threat, seed=0)[:2].tolist()


def describe_suites():
    names = ("fgsm", "cw", "pgd-50-10", "autoattack", "rand", "race")
    return {
        name: [repr((a.name, dataclasses.astuple(a))) for a in suites.stages(name)]
        for name in names
    }


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * case.endswith("l2")) for case in CASES]
)
def test_an_attack_gives_the_points_of_its_version(case):
    expected, actual = json.loads(GOLDEN_FILE.read_text())[case], measure_case(case)
    assert actual["versions"] == expected["versions"]
    assert actual["robust"] == expected["robust"] and any(actual["robust"])
    np.testing.assert_allclose(actual["projections"], expected["projections"], atol=0.01)


def test_the_suites_have_the_budgets_and_targets_of_their_versions():
    golden = json.loads(GOLDEN_FILE.read_text())
    assert describe_suites() == golden["suites"] and rank_targets() == golden["race targets"]
    assert {name for case in CASES for name in golden[case]["versions"]} == set(versions.VERSIONS)


if __name__ == "__main__":
    golden = {case: measure_case(case) for case in CASES}
    golden |= {"suites": describe_suites(), "race targets": rank_targets()}
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in golden.items())
    GOLDEN_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
