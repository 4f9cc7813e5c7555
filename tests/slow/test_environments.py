"""Installs where users do: at the lowest allowed versions, on Colab's pins, and with extras."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import tomllib

import pytest

from tests import support
from tests.support import ROOT, TINY_FLAGS

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# From the package lists that Colab publishes for its GPU runtimes, before and after CUDA 13.
COLAB_SHARED = ["numpy==2.1.3", "matplotlib==3.10.0", "flax==0.11.2", "scikit-learn==1.6.1"]
COLAB = {
    "cuda12": ["jax==0.7.2", "jaxlib==0.7.2", "jax-cuda12-plugin==0.7.2", "jax-cuda12-pjrt==0.7.2"],
    "cuda13": [
        *(f"{name}==0.11.1" for name in ("jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda13-pjrt")),
        *("optax==0.2.8", "orbax-checkpoint==0.12.8", "etils==1.14.0", "gcsfs==2025.12.0"),
    ],
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def environment(tmp_path):
    """Makes a virtual environment with some packages, and returns its Python."""

    def make(version, *packages):
        on_path = shutil.which(f"python{version}")
        from_pyenv = pathlib.Path.home().glob(f".pyenv/versions/{version}.*/bin/python")
        for python in [*from_pyenv, *filter(None, [on_path])]:
            if not subprocess.run([python, "-m", "venv", tmp_path / "env"]).returncode:
                run(tmp_path / "env/bin/python", "-m", "pip", "install", "--quiet", *packages)
                return tmp_path / "env/bin/python"
        pytest.skip(f"needs Python {version}")

    yield make
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


@pytest.fixture
def source(tmp_path):
    """A copy to build from, since pip writes into the folder that it builds."""
    shutil.copytree(ROOT / "fgsm_jax", tmp_path / "source/fgsm_jax")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def test_two_hosts_train_and_evaluate_at_the_lowest_allowed_versions(environment, source, tmp_path):
    lowest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
    python = environment("3.11", source, *lowest)
    variables = os.environ | {"PYTHON": str(python), "PORT": str(support.free_port())}
    flags = ["--config=digits", *TINY_FLAGS, "--config.eval.suites=apgd", "--workdir=run[1]"]
    flags += ["--config.eval.save_images"]
    assert "2 hosts" in run(ROOT / "launch/local.sh", "2", *flags, env=variables, cwd=tmp_path)
    for command in ("export", "report"):
        run(python, "-m", "fgsm_jax.main", command, "run[1]", cwd=tmp_path)


@pytest.mark.parametrize("cuda", COLAB)
def test_the_notebooks_install_keeps_colabs_gpu_plug_in_usable(cuda, environment, source, tmp_path):
    python = environment("3.13", *COLAB[cuda], *COLAB_SHARED)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    cells = json.loads((ROOT / "notebooks/tour.ipynb").read_text())["cells"]
    install, check = ("".join(cell["source"]) for cell in cells[1:3])
    install = install.replace('SOURCE = ".."', f"SOURCE = {str(source)!r}")
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}}
    run(python, "-c", install, **options)

    versions = dict(
        re.findall(r"(\S+)==(\S+)", run(python, "-m", "pip", "freeze").replace("_", "-"))
    )
    plug_ins = {name: version for name, version in versions.items() if name.startswith("jax-cuda")}
    assert plug_ins == {f"jax-{cuda}-{part}": versions["jaxlib"] for part in ("pjrt", "plugin")}
    run(python, "-m", "pip", "check")
    options["env"]["JAX_PLATFORMS"] = "cpu"
    fallen_back = subprocess.run(
        [python, "-c", f"{install}\n{check}"], capture_output=True, **options
    )
    assert b"accelerator that JAX cannot use" in fallen_back.stderr
    job = ["--config=digits", *TINY_FLAGS, "--config.eval.suites=pgd-5-1"]
    assert "pgd-5-1" in run(python, "-m", "fgsm_jax.main", *job, **options)


def test_the_advice_for_tensorflow_works_on_python_3_12(environment, source):
    python = environment("3.12", f"{source}[tensorflow]")
    run(python, "-c", "import fgsm_jax, tensorflow; assert int(tensorflow.constant(2) + 3) == 5")


def test_the_documented_install_gives_jax_and_pytorch_one_cuda(environment, source):
    python = environment("3.12", "uv")
    assert "'.[cuda13,torch]'" in (ROOT / "docs/evaluation.md").read_text()
    resolve = [
        "pip",
        "compile",
        "--extra=cuda13",
        "--extra=torch",
        "pyproject.toml",
    ]
    chosen = run(python, "-m", "uv", *resolve, cwd=source)
    assert re.findall(r"^nvidia-(?:cudnn|nccl)-(cu\d+)", chosen, re.MULTILINE) == ["cu13", "cu13"]
