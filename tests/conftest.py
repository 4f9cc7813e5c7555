import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

# One cache for every worker and subprocess, away from the user's own.
os.environ["XDG_CACHE_HOME"] = os.path.join(tempfile.gettempdir(), f"fgsm_jax-tests-{os.getuid()}")
# The tests run on a GPU if there is one, which the workers then share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Otherwise a GPU rounds the reference computations to TF32.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
# A very large timeout in the environment raises OverflowError in the Hub's client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
# With a worker on each core, PyTorch's own threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
if os.environ.get("FGSM_JAX_TEST_FAST_COMPILE"):
    # Most of the quick tests' time is compilation. The slow tests keep XLA's defaults.
    xla_flags = ["--xla_llvm_disable_expensive_passes=true", "--xla_backend_optimization_level=1"]
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        xla_flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*xla_flags, os.environ.get("XLA_FLAGS", "")])

import jax
import pytest

import fgsm_jax
from tests import support

jax.config.update("jax_num_cpu_devices", 4)
fgsm_jax.devices.prepare()
fgsm_jax.compilation.enable_cache()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    quick_functions = set()
    for item in items:
        if item.get_closest_marker("slow_after_first"):
            if item.function in quick_functions:
                item.add_marker(pytest.mark.slow)
            quick_functions.add(item.function)


@pytest.fixture(scope="session")
def shared():
    """A folder of real data and reference models, which is not part of the repository."""
    folder = pathlib.Path(os.environ.get("FGSM_JAX_TEST_DATA", support.ROOT.parent / "shared/data"))
    if not folder.is_dir():
        pytest.skip("set FGSM_JAX_TEST_DATA to run the tests on real data")
    return folder


@pytest.fixture(scope="session")
def real_data(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real_data")
    subprocess.run([sys.executable, shared / "unpack", folder], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run on digits. Tests that change it work on a copy."""
    config = support.tiny({"train.epochs": 4, "data.train_size": 512, "eval.suites": "fgsm"})
    return fgsm_jax.train(config, tmp_path_factory.mktemp("trained"))


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained.workdir, tmp_path / "copy")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def as_accelerator(monkeypatch):
    """Makes a CPU take the branches that a GPU or TPU would."""
    monkeypatch.setenv(fgsm_jax.devices.REHEARSAL, "1")


@pytest.fixture
def one_device(monkeypatch):
    for name in ("devices", "local_devices"):
        list_devices = getattr(jax, name)
        monkeypatch.setattr(jax, name, lambda *a, f=list_devices, **k: f(*a, **k)[:1])
    monkeypatch.setattr(jax, "device_count", lambda: 1)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
