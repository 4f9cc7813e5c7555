"""The launch scripts, with stand-ins for Slurm, gcloud and the VMs' tools."""

import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import pytest

from tests.support import ROOT

LAUNCH = ROOT / "launch"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a command that is found before the system's own."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def write(name, body):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(["bash", *command], env=environment, capture_output=True, text=True)


def array(*tasks):
    bounds = {"MIN": min(tasks), "MAX": max(tasks), "COUNT": len(tasks)}
    return [{f"SLURM_ARRAY_TASK_{k}": v for k, v in {**bounds, "ID": n}.items()} for n in tasks]


@pytest.mark.parametrize("name", ["multi_gpu.sh", "slurm.sbatch", "slurm_sweep.sbatch"])
def test_a_gpu_script_stops_at_once_without_a_gpu(name, script, tmp_path):
    if jax.default_backend() == "gpu":
        pytest.skip("needs a machine without a GPU")
    # The stand-in drops --distributed, which would look for a cluster.
    script("srun", 'exec $(printf "%s\\n" "$@" | grep -Ev "^--(distributed|cpus|kill)")')
    words = ROOT / "configs/studies/figure6.py" if "sweep" in name else "--config=digits"
    done = run(LAUNCH / name, words, PYTHON=sys.executable, **array(0)[0])
    assert done.returncode == 2 and "asks for a cuda device" in done.stderr
    assert not list(tmp_path.rglob("config.json"))


def test_any_part_of_an_array_can_be_submitted_again(script):
    script("srun", 'echo "$1" "${@: -1}" >&2')

    def shards(study, *tasks, **variables):
        commands = (
            run(LAUNCH / "slurm_sweep.sbatch", study, SLURM_CPUS_PER_TASK=6, **task, **variables)
            for task in array(*tasks)
        )
        return [done.stderr.strip().removeprefix("--cpus-per-task=6 --shard=") for done in commands]

    assert shards("a.py", *range(8)) == [f"{n}/8" for n in range(8)]
    assert shards("a.py", 3) + shards("a.py", 2, 5) == ["3/8", "2/8", "5/8"]
    assert shards("a.py", 0, 1) == ["0/8", "1/8"]
    assert sorted(shards("b.py", 1, 2, 3)) == ["0/3", "1/3", "2/3"]
    assert "SHARDS=" in shards("c.py", 3)[0]
    assert shards("c.py", 3, SHARDS=4) == ["3/4"]


def test_a_tpu_job_has_the_working_tree_a_new_python_and_outlives_its_connection(script, tmp_path):
    checkout, vm = tmp_path / "checkout", tmp_path / "vm"
    shutil.copytree(LAUNCH, checkout / "launch"), vm.mkdir()
    subprocess.run(["git", "init", "-q", checkout], check=True)
    (checkout / "uncommitted.py").write_text("an edit")
    script(
        "gcloud", f'[[ $4 == scp ]] && exec cp "$5" "$6" {vm}; cd {vm}; eval "${{8#--command=}}"'
    )
    script("python3", f"mkdir -p .tools/bin .venv/bin; cp {tmp_path}/bin/uv .tools/bin")
    script("uv", f'echo "$@" >>{vm}/uv.log; cp {tmp_path}/bin/job .venv/bin/python')
    wait = f"for _ in $(seq 300); do [[ -e {vm}/go ]] && break; sleep 0.1; done"
    script("job", f'echo started "$JAX_PLATFORMS" "$3"; {wait}; cat uncommitted.py; exit 7')
    command = ["bash", checkout / "launch/tpu.sh", "name", "zone", "--config=a b"]

    def attach():
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)

    with attach() as first:
        assert first.stdout.readline() == "started tpu,cpu --config=a b\n"
        os.killpg(first.pid, signal.SIGHUP)
    time.sleep(0.3)
    with attach() as second:
        assert "already running" in second.stdout.readline()
        (vm / "go").touch()
        assert "an edit" in second.stdout.read()
    assert second.returncode == 7 and "--python=3.12" in (vm / "uv.log").read_text()
