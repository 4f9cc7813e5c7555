import csv
import json
import pathlib
import shutil

import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import InputError, files
from fgsm_jax.main import main
from fgsm_jax.studies import costs, figures, outcomes, study, sweeps, tables
from tests import support
from tests.support import ROOT, TINY, TINY_FLAGS

STUDIES = ROOT / "configs/studies"
ROWS_AND_PUBLISHED = {
    **{"table1": (4, 4), "table2": (12, 12), "table3": (3, 3), "table4": (4, 4), "table5": (5, 5)},
    **{"table6": (10, 10), "table7": (7, 7), "fixed_noise": (2, 2), "costs": (4, 4)},
    **{"figure3": (2, 0), "figure4": (3, 0), "figure5a": (5, 0), "figure5b": (5, 0)},
    **{"figure6": (1, 0), "figure7": (4, 0), "figure8": (64, 0), "gradnorm_beta": (6, 0)},
    **{"search": (24, 0), "tricks": (16, 0), "claims": (19, 0), "speedrun_search": (24, 0)},
    **{"speedrun_ingredients": (8, 0), "speedrun_result": (1, 0), "speedrun_proxy": (9, 0)},
}


def plan(name):
    return sweeps.plan(study.load(STUDIES / f"{name}.py", {}), files.absolute("/nonexistent"))


@pytest.mark.parametrize("name", sorted(path.stem for path in STUDIES.glob("*.py")))
def test_the_plan_of_each_study(name):
    loaded = study.load(STUDIES / f"{name}.py", {})
    published = sum(bool(study.published_figures(row.published)) for row in loaded.rows)
    assert (len(loaded.rows), published) == ROWS_AND_PUBLISHED[name]
    assert len(plan(name)) == sum(len(row.seeds or loaded.seeds) for row in loaded.rows)


def test_studies_share_the_runs_that_they_have_in_common():
    first, second, third = ({job.workdir for job in plan(f"table{n}")} for n in (1, 2, 3))
    assert (len(first & second), len(first & third)) == (6, 3)


def test_a_run_is_found_when_its_data_turned_the_crop_off(tmp_path):
    fields = TINY | {"data.name": "digits", "monitor.size": 0, "train.epochs": 1}
    rows = study.cross({"FGSM": "fgsm"}, fields=fields)
    wanted, root = study.Study("Digits", rows, seeds=(0,)), files.absolute(tmp_path)
    sweeps.sweep(wanted, root)
    assert [job.is_done for job in sweeps.plan(wanted, root)] == [True]


def test_a_sweep_passes_a_failure_skips_finished_runs_and_reports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("""
from fgsm_jax.studies import Study, cross
def get_study():
    rows = cross({"bad": "digits+cvt"}, fields={"model.first_stride": 3})
    return Study("Mine", rows + cross({"good": "digits"}), seeds=(0, 1))
""")
    flags = ["mine.py", *TINY_FLAGS, "--config.monitor.size=0"]
    assert main(["sweep", *flags, "--shard=1/2"]) == 0
    assert "Rough estimate" in capsys.readouterr().err
    assert main(["sweep", *flags]) == 1
    output = capsys.readouterr().err
    assert "4 runs, of which 2 are not finished" in output and "2 of 2 runs failed" in output

    assert main(["report", *flags]) == 0
    bad, good = csv.DictReader((tmp_path / "runs/reports/mine/table.csv").open())
    a, b = (
        100 * json.loads(path.read_text())["clean_accuracy"]
        for path in tmp_path.glob("runs/*/*/results.json")
    )
    assert (bad["seeds"], bad["clean %"]) == ("2 (2 missing)", "")
    assert float(good["clean %"]) == pytest.approx((a + b) / 2, abs=1e-3)
    assert float(good["clean % std"]) == pytest.approx(abs(a - b) / 2**0.5, abs=1e-3)
    recorded = json.loads(next(tmp_path.glob("runs/*/*/results.json")).read_text())
    assert float(good["PFLOP"]) == pytest.approx(recorded["training_pflop"], rel=5e-3)
    assert (tmp_path / "runs/reports/mine/curves.pdf").read_bytes().startswith(b"%PDF")


def test_unlike_runs_are_apart_and_faulty_ones_are_shown(trained, tmp_path):
    def copy(name, edit=lambda results: results):
        folder = shutil.copytree(
            trained.workdir, tmp_path / name, ignore=lambda *_: ["checkpoints"]
        )
        (folder / "results.json").write_text(json.dumps(edit(trained.results)))
        record = (folder / "config.json").read_text()
        (folder / "config.json").write_text(record.replace('"seed": 0', f'"seed": {len(name)}'))
        return files.absolute(folder)

    plain, collapsed, unfinished = copy("plain"), copy("collapsed"), copy("unfinished")
    (unfinished / "results.json").unlink()
    metrics = collapsed / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"collapsed": false', '"collapsed": true'))
    fewer = copy("few", lambda results: results | {"count": 5})
    table = tables.build(
        outcomes.of_workdirs([plain, collapsed, unfinished, fewer, plain / "absent"])
    )
    assert table["seeds"] == ["3 (1 collapsed, 1 unfinished)", "1", "1 (1 missing)"]
    assert table["images"] == ["32", "5", None]


def test_one_run_with_two_evaluations_is_refused():
    rows = study.cross({"FGSM": "fgsm"}, {"eval.size": (16, 32)})
    with pytest.raises(InputError, match="two sets of eval"):
        sweeps.plan(study.Study("Sizes", rows), files.absolute("/nonexistent"))


def test_names_stay_text():
    table = {"run": ["=a|b_<i>\n\\input{x}%"], "seeds": ["1"]}
    assert tables.markdown(table).splitlines()[2] == r"| =a\|b\_\<i\> \\input{x}% | 1 |"
    expected = r"=a\textbar{}b\_\textless{}i\textgreater{} \textbackslash{}input\{x\}\% & 1 \\"
    assert expected in tables.latex(table)
    assert tables.comma_separated(table).splitlines()[1].startswith("\"'=a|b")


@pytest.mark.slow
def test_the_committed_tables_follow_from_the_committed_runs(tmp_path):
    folders = [
        path.parent
        for path in ROOT.glob("results/*/table.md")
        if (STUDIES / f"{path.parent.name}.py").exists()
    ]
    assert folders
    for folder in folders:
        loaded = study.load(STUDIES / f"{folder.name}.py", {})
        table = tables.build(outcomes.of_study(loaded, files.absolute(ROOT / "results/runs")))
        assert tables.comma_separated(table) == (folder / "table.csv").read_text()
        assert "missing" not in "".join(table["seeds"])


STUDY = """
import jax.numpy as jnp
from fgsm_jax.studies import Study, cross
def get_study():
    return Study("Mine", {rows}, seeds={seeds}, {options})
"""
QUICK = [*TINY_FLAGS[:-1], "--config.monitor.size=0", "--config.train.epochs=1"]


def write_study(name, rows, seeds=(0,), options=""):
    pathlib.Path(f"{name}.py").write_text(STUDY.format(rows=rows, seeds=seeds, options=options))
    return [f"{name}.py", *QUICK]


def reported(flags):
    assert main(["report", *flags, "--out=out"]) == 0
    return list(csv.DictReader(pathlib.Path("out/table.csv").open()))


@pytest.mark.slow
def test_studies_that_share_a_run_keep_their_own_evaluations(elsewhere, capsys):
    evaluations = {"a": ("fgsm", 0), "b": ("pgd-2-1", 0), "c": ("fgsm", 1)}
    studies = {}
    for name, (suite, seed) in evaluations.items():
        fields = {"eval.suites": suite, "eval.seed": seed}
        studies[name] = write_study(name, f"cross({{'A': 'digits'}}, fields={fields})")
    for flags in studies.values():
        assert main(["sweep", *flags]) == 0
    (workdir,) = pathlib.Path("runs/studies").iterdir()
    whole = (workdir / "metrics.jsonl").read_text()
    (workdir / "metrics.jsonl").write_text(whole[:20])
    for name, flags in studies.items():
        (row,) = reported(flags)
        assert "unfinished" not in row["seeds"] and row[f"{evaluations[name][0]} %"]
    assert main(["sweep", *studies["a"]]) == 0
    assert (workdir / "metrics.jsonl").read_text() == whole


@pytest.mark.slow
def test_a_sweep_tells_plug_ins_apart_by_what_they_compute(elsewhere, capsys):
    def rows(*weights):
        losses = [
            f"lambda step: {each} * jnp.sin(step.logits(step.clean))[:, 0]" for each in weights
        ]
        crosses = (
            f"cross({{'{at}': 'digits'}}, fields={{'method.losses': {loss}}})"
            for at, loss in enumerate(losses)
        )
        return " + ".join(crosses)

    flags = [*write_study("mine", rows(0.1, 0.2)), "--config.eval.suites="]
    assert main(["sweep", *flags]) == 0
    write_study("mine", rows(0.3, 0.1))
    assert ["missing" in row["seeds"] for row in reported(flags)] == [True, False]


@pytest.mark.slow
def test_seeds_trained_on_other_data_are_kept_apart(elsewhere):
    flags = write_study("mine", "cross({'A': 'digits'})", seeds=(0, 1))
    flags += ["--config.data.name=set.npz", "--config.eval.suites="]
    for seed in (0, 1):
        np.savez("set.npz", **support.digits_arrays(seed))
        assert main(["sweep", *flags, f"--config.seed={seed}"]) == 0
    assert reported(flags)[0]["seeds"].startswith("2 (1 stale")
    first, second = reported(list(map(str, pathlib.Path("runs/studies").iterdir())))
    assert first["seeds"][0] == second["seeds"][0] == "1"
    assert "training data" in first["run"] and first["run"] != second["run"]


def test_a_copy_is_no_second_seed_and_other_evaluations_are_named(trained, tmp_path):
    folders = [shutil.copytree(trained.workdir, tmp_path / name / "run") for name in "abc"]
    fgsm_jax.train(fgsm_jax.override(trained.config, {"eval.checkpoint": "best"}), folders[2])
    table = tables.build(outcomes.of_workdirs(list(map(files.absolute, folders))))
    assert table["run"] == ["a/run", "b/run (repeats seed 0)", "c/run (repeats seed 0)"]
    assert table["checkpoint, split"] == ["last, test", "last, test", "best, test"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("against='model.activation'", "values are numbers"),
        ("against='eps'", "swept field"),
        ("curve='pgd_acuracy'", "'pgd_accuracy'"),
        ("curve='gradient_norm'", "monitor.size"),
        ("maths=True", "not valid maths"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_refused_at_the_plan(options, message, elsewhere, capsys):
    rows = "cross({'$q^^2$': 'digits'}, {'model.activation': ('relu', 'silu')})"
    assert main(["sweep", *write_study("mine", rows, options=options), "--plan"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("maths", [False, True])
def test_long_titles_neither_overlap_nor_leave_the_figure(maths, trained):
    outcome = outcomes.read(trained.workdir)
    label = "ZeroGrad with $q = 0.2$ and label smoothing, first_stride 2, weightnorm_weight {}"
    groups = [
        outcomes.Group(study.Row(label.format(n), trained.config), [outcome]) for n in range(6)
    ]
    figure = figures.curves(groups, None, maths)
    figure.draw_without_rendering()
    boxes = [axes.title.get_window_extent() for axes in figure.axes[:6]]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)
    assert figure.axes[0].title.get_parse_math() == maths
    assert ("$q = 0.2$" in tables.latex({"run": [label], "seeds": ["1"]}, maths)) == maths


@pytest.mark.parametrize(
    ("label", "presets"),
    [("Wong et al.", "fast+short"), ("Str2 + Smooth", "str2+smooth"), ("PGD-10", "pgd10")],
)
def test_a_landmark_has_the_compute_of_its_recipe(label, presets):
    config = fgsm_jax.override(fgsm_jax.load_config(presets), {"monitor.size": 0})
    data = fgsm_jax.load_data(config, support.random_data(128, (32, 32, 3), classes=10))
    counted = costs.operations(config, data)[0] * 50_000 / 128 / 1e15
    assert study.published_table("landmarks")[label]["pflop"] == pytest.approx(counted, rel=0.02)


def test_the_compute_figure_keeps_measured_and_published_points_apart(trained):
    group = outcomes.Group(study.Row("Mine", trained.config), [outcomes.read(trained.workdir)])
    measured, published = figures.against_compute([group], maths=False).axes[0].lines
    suite, accuracy = [*trained.results["robust_accuracy"].items()][-1]
    assert measured.get_xydata().tolist() == [[trained.results["training_pflop"], 100 * accuracy]]
    assert suite in measured.get_label() and "published" in published.get_label()
    assert [24, 46.4] in published.get_xydata().tolist()
