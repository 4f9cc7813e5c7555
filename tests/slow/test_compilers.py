"""XLA's GPU compiler builds the headline programs for H100s, and they lower for a TPU."""

import json
import os
import platform
import subprocess
import sys

import jaxlib
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cuda_compiler(tmp_path_factory):
    """The plug-in and ptxas, in a folder of their own so that no other test loads them."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("needs Linux on x86-64")
    folder = tmp_path_factory.mktemp("cuda")
    wheels = [f"jax-cuda12-{part}=={jaxlib.__version__}" for part in ("plugin", "pjrt")]
    install = ["pip", "install", "--quiet", "--no-deps", f"--target={folder}", *wheels]
    subprocess.run([sys.executable, "-m", *install, "nvidia-cuda-nvcc-cu12"], check=True)
    tools = folder / "nvidia/cuda_nvcc"
    return {"PYTHONPATH": str(folder), "PATH": f"{tools / 'bin'}:{os.environ['PATH']}"}


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("hardware", ["h100", "tpu"])
def test_the_train_step_and_every_attack_build(hardware, count, request):
    variables = request.getfixturevalue("cuda_compiler") if hardware == "h100" else {}
    command = [
        sys.executable,
        "-m",
        "benchmarks.compiled",
        f"--hardware={hardware}",
        f"--devices={count}",
    ]
    command += ["--train=wrn+str2+smooth", "--attacks=pgd-50-10,autoattack,race"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    train, *attacks = map(json.loads, done.stdout.splitlines())
    assert [row["program"] for row in attacks[:7]] == [
        "pgd-50-10",
        "apgd-ce",
        "apgd-t",
        "fab-t",
        "square",
        "round 1",
        "square probe",
    ]
    # WideResNet-34-10 has 34 convolutions, and every program makes at least one forward pass.
    assert all(
        row["convolutions"] >= 34 and row.get("peak_gb", 0) < 40 for row in (train, *attacks)
    )
    assert all(row["collectives"] == 0 for row in attacks)
    assert train["collectives"] > 0 or count == 1
