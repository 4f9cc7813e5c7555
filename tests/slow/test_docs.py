"""Runs the manual's examples at a tiny size, and the notebook and the quickstart as they are."""

import re
import shlex
import sys

import pytest

import fgsm_jax
from fgsm_jax.main import main
from tests.support import ROOT, TINY, TINY_FLAGS, read_json

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"```(python|bash)\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]
SMALLER = {"data.name": "digits", "train.epochs": 1, "monitor.size": 8}


@pytest.fixture
def checkout_with_cifar(real_data, tmp_path, monkeypatch):
    """Puts the shipped model in `tmp_path`, and CIFAR-10 where it would be downloaded to."""
    (tmp_path / "pretrained").symlink_to(ROOT / "pretrained")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cache/fgsm_jax").mkdir(parents=True)
    (tmp_path / "cache/fgsm_jax/data").symlink_to(real_data)


@pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    pytest.importorskip("torch")
    if 'load("pretrained/' in page.read_text():
        request.getfixturevalue("checkout_with_cifar")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    compose, names, ran = fgsm_jax.compose, {"__name__": "example"}, 0
    monkeypatch.setattr(
        fgsm_jax, "compose", lambda *presets: fgsm_jax.override(compose(*presets), TINY | SMALLER)
    )
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(block, names)
            ran += 1
        for line in re.findall(
            r"^python -m fgsm_jax\.main (.*)", block.replace("\\\n", ""), re.MULTILINE
        ):
            words = shlex.split(line, comments=True)
            if words[0] not in ("evaluate", "export"):
                words += [
                    *TINY_FLAGS,
                    *(f"--config.{name}={value}" for name, value in SMALLER.items()),
                ]
                words += ["--config.seed=0"]
            assert main(words) == 0, line
            ran += 1
    if "get_study" in names:
        assert len(names["get_study"]().rows) == 4
    assert ran


@pytest.mark.usefixtures("checkout_with_cifar")
def test_the_notebook_runs_and_a_training_cell_can_be_run_again(tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    monkeypatch.setenv("FGSM_JAX_TOUR_SIZE", "small")
    notebook = nbformat.read(ROOT / "notebooks/tour.ipynb", 4)
    training = next(cell for cell in notebook.cells if "fgsm_jax.train" in cell.source)
    notebook.cells.append(nbformat.v4.new_code_cell(training.source))
    (folder := tmp_path / "notebooks").mkdir()
    nbclient.execute(notebook, cwd=folder, timeout=600)
    shown = {
        kind
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        for kind in output.get("data", {})
    }
    assert {"text/html", "image/png"} <= shown
    assert "already finished" in str(notebook.cells[-1].outputs)
    assert_collapse_and_cure(folder / "runs/tour/small", "fgsm", "str2_smooth")


@pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")
def test_the_quickstart_shows_a_collapse_and_a_cure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    recipe = (ROOT / "Makefile").read_text().partition("\nquickstart:")[2].partition("\n\n")[0]
    for line in re.findall(r"\$\(MAIN\) (.*)", recipe.replace("\\\n", "")):
        assert main(shlex.split(line)) == 0, line
    assert_collapse_and_cure(tmp_path / "runs", "quickstart_fgsm", "quickstart_str2_smooth")


def assert_collapse_and_cure(root, *names):
    plain, cured = (read_json(root / name / "results.json") for name in names)
    assert "collapsed" in plain["warnings"] and plain["worst_case_accuracy"] < 0.05
    assert "collapsed" not in cured["warnings"] and cured["worst_case_accuracy"] > 0.2
