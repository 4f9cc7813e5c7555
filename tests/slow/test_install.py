"""Installs into a clean environment, and runs outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, TINY_FLAGS

pytestmark = pytest.mark.slow

CHECK = """
import importlib.metadata as metadata, importlib.util, fgsm_jax
from fgsm_jax.studies import study
assert fgsm_jax.__version__ == metadata.version("fgsm-jax") and "site-packages" in fgsm_jax.__file__
assert not any("git+" in requirement for requirement in metadata.requires("fgsm-jax"))
assert importlib.util.find_spec("torch") is None and study.published_figures("costs: FGSM")
"""


def test_a_wheel_and_a_git_address_each_run_the_main_job(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("git", "clone", ROOT, "source")
    run(sys.executable, "-m", "build", "--wheel", "--outdir=.", "source")
    shutil.rmtree(tmp_path / "source")
    run(sys.executable, "-m", "venv", "env")
    python, (wheel,) = tmp_path / "env/bin/python", tmp_path.glob("*-py3-none-any.whl")
    job = ["-m", "fgsm_jax.main", "--config=wrn+str2+smooth+digits", *TINY_FLAGS]
    for number, source in enumerate([("--only-binary=:all:", wheel), (f"git+file://{ROOT}",)]):
        run(python, "-m", "pip", "install", *source)
        run(python, "-c", CHECK)
        assert "autoattack" in run(
            python, *job, "--config.eval.suites=autoattack", f"--workdir={number}"
        )
        run(python, "-m", "pip", "uninstall", "--yes", "fgsm-jax")
