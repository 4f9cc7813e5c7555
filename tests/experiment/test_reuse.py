"""A stored result is reused only if its key is exact, and it tells its whole history."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import InputError, files, train
from fgsm_jax.evaluation import cascade, scheduler, versions
from fgsm_jax.main import main
from fgsm_jax.studies import outcomes, tables
from tests import support
from tests.support import Small, read_json, tiny

pytestmark = [
    pytest.mark.usefixtures("elsewhere"),
    pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning"),
]

QUICK = {"model.name": Small, "monitor.size": 0, "train.epochs": 1}
MODEL, IMAGES, LABELS, RADII = support.linear_problem()
EPS = float(np.median(RADII))


@pytest.fixture
def evaluation_calls(monkeypatch):
    calls, evaluate = [], cascade.evaluate
    monkeypatch.setattr(cascade, "evaluate", lambda *a, **k: calls.append(1) or evaluate(*a, **k))
    return calls


@pytest.fixture
def evaluate_code(monkeypatch):
    np.savez("test.npz", x=IMAGES, y=LABELS)
    monkeypatch.setitem(sys.modules, "my_models", module := types.ModuleType("my_models"))

    def compute_robust_accuracy(model, suite="fgsm", **options):
        module.build = lambda: model
        fields = {"data.name": "test.npz", "eps": EPS, "eval.suites": suite}
        return fgsm_jax.evaluate_run("my_models:build", fields, **options)["robust_accuracy"][suite]

    return compute_robust_accuracy


def make_defence(strength, where):
    """`MODEL` behind a step that is the identity on the clean images, and undoes attacks."""

    def defend(x):
        distances = np.abs(np.asarray(x)[:, None] - IMAGES).sum(axis=(2, 3, 4))
        return np.float32(strength * (IMAGES[distances.argmin(axis=1)] - np.asarray(x)))

    if where == "torch":
        torch = pytest.importorskip("torch")
        weights = torch.tensor(np.array(jax.jacobian(MODEL)(IMAGES[:1])).reshape(2, -1))

        class Defended(torch.nn.Module):
            def forward(self, x):
                x = x.permute(0, 2, 3, 1)
                return (x + torch.tensor(defend(x.detach())) - 0.5).flatten(1) @ weights.T

        return Defended().eval()

    def compute_logits(x):
        constant = jax.lax.stop_gradient(x)
        if where == "callback":
            return MODEL(x + jax.pure_callback(defend, x, constant))
        nearest = jnp.abs(constant[:, None] - IMAGES).sum(axis=(2, 3, 4)).argmin(axis=1)
        return MODEL(x + strength * (jnp.asarray(IMAGES)[nearest] - constant))

    return compute_logits


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("where", ["jax", "callback", "torch"])
def test_an_edited_defence_gets_a_fresh_result(where, evaluate_code, evaluation_calls):
    assert evaluate_code(make_defence(1.0, where)) == 1
    assert evaluate_code(make_defence(0.0, where), resume=True) == (RADII > EPS).mean()
    assert evaluate_code(make_defence(1.0, where)) == 1
    assert len(evaluation_calls) == (2 if where == "jax" else 3)


@pytest.mark.parametrize("resume", [False, True])
def test_a_modules_unfinished_work_resumes_only_on_request(resume, evaluate_code, monkeypatch):
    module, run_attack, waiting_counts = make_defence(0.0, "torch"), scheduler.run, []

    def interrupt_first_run(attack, stage, problem, ledger):
        waiting_counts.append(ledger.waiting(stage).sum())
        run_attack(attack, stage, problem, ledger)
        if len(waiting_counts) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(scheduler, "run", interrupt_first_run)
    with pytest.raises(KeyboardInterrupt):
        evaluate_code(module)
    assert evaluate_code(module, resume=resume) == (RADII > EPS).mean()
    assert waiting_counts == [24, 0 if resume else 24]


@pytest.mark.usefixtures("one_device")
def test_a_run_whose_plug_in_calls_the_host_resumes_only_on_request():
    table = np.ones(128, np.float32)

    def weighted(step):
        like = jnp.zeros(len(step.indices))
        weights = jax.pure_callback(lambda indices: table[np.asarray(indices)], like, step.indices)
        return weights * step.cross_entropy(step.logits(step.adversarial))

    config = tiny(QUICK | {"method.losses": weighted})
    first = train(config, "run")
    before = support.snapshot("run")
    with pytest.raises(InputError, match="--resume"):
        train(config, "run")
    assert support.snapshot("run") == before
    assert train(config, "run", resume=True).results == first.results


def test_a_renamed_plug_in_keeps_its_run_with_its_options():
    def first(step, *, weight=0.1):
        return weight * step.logits(step.adversarial).mean()

    def another(step, *, factor=0.1):
        return factor * step.logits(step.adversarial).mean()

    run = train(tiny(QUICK | {"method.losses": first, "method.first_weight": 0.5}), "run")
    renamed = QUICK | {"method.losses": another}
    assert train(tiny(renamed | {"method.another_factor": 0.5}), "run").history == run.history
    with pytest.raises(InputError, match="holds another run"):
        train(tiny(renamed), "run", resume=True)


def test_a_report_shows_every_evaluation_of_a_run(copy):
    assert main(["evaluate", str(copy), "--suite=pgd-4-1"]) == 0
    assert set(read_json(copy / "results.json")["robust_accuracy"]) == {"fgsm", "pgd-4-1"}
    added = read_json(copy / "evaluation.json")[0]["robust_accuracy"]["pgd-4-1"]
    other = fgsm_jax.evaluate_run(copy, {"eps": "2/255", "eval.size": 16})["robust_accuracy"]
    table = tables.build(outcomes.of_workdirs([files.absolute(copy)]))
    assert (table["eps"], table["images"]) == (["8/255", "2/255"], ["32", "16"])
    assert table["pgd-4-1 %"][0].mean == 100 * added
    assert table["fgsm %"][1].mean == 100 * other["fgsm"]


@pytest.mark.parametrize(
    ("name", "is_repeated"), [("fgsm", True), ("verdicts", True), ("square", False)]
)
def test_only_a_new_version_of_its_own_attacks_repeats_an_evaluation(
    name, is_repeated, trained, copy, evaluation_calls, monkeypatch
):
    monkeypatch.setitem(versions.VERSIONS, name, 99)
    train(trained.config, copy)
    assert len(evaluation_calls) == is_repeated


def test_fine_tuning_counts_and_shows_its_parents_compute(trained):
    fields = {"train.epochs": 4, "data.train_size": 512, "eval.suites": "fgsm"}
    parent_pflop, parent = trained.results["training_pflop"], trained.workdir
    for generation in (2, 3):
        run = train(tiny(fields | {"model.init_from": parent}), f"run{generation}")
        assert run.results["training_pflop"] == pytest.approx(generation * parent_pflop)
        parent = fgsm_jax.export(run.workdir, f"export{generation}")
    assert f"including {2 * parent_pflop:.3g} PFLOP" in (parent / "README.md").read_text()

    fgsm_jax.export(trained.classifier, "bare")
    unknown = train(tiny(fields | {"model.init_from": "bare"}), "unknown")
    assert "excluding unknown compute" in repr(unknown)
    assert tables.build(outcomes.of_workdirs([run.workdir, unknown.workdir]))["run"] == [
        "run3 (fine-tuned)",
        "unknown (fine-tuned, pretraining not counted)",
    ]


BIASES = np.zeros(10, np.float32)


class WithHostBiases(Small):
    def __call__(self, images, train):
        biases = jax.pure_callback(lambda: BIASES.copy(), jax.ShapeDtypeStruct((10,), np.float32))
        return Small.__call__(self, images, train) + biases


@pytest.mark.usefixtures("one_device")
def test_results_of_a_model_that_calls_the_host_follow_its_latest_evaluation(monkeypatch):
    run = train(tiny(QUICK | {"model.name": WithHostBiases, "eval.suites": "fgsm"}), "run")
    monkeypatch.setitem(globals(), "BIASES", 1e3 * np.eye(10, dtype=np.float32)[3])
    fgsm_jax.evaluate_run("run")
    labels = fgsm_jax.load_data(run.config).test.labels[:32]
    assert read_json("run/results.json")["robust_accuracy"] == {"fgsm": (labels == 3).mean()}
    assert run.robust_accuracy != {"fgsm": (labels == 3).mean()}
