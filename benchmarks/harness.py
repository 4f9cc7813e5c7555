"""Runs each measurement in a process of its own, and keeps the rows as they come."""

import contextlib
import importlib
import inspect
import json
import os
import pathlib
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

ROOT = pathlib.Path(__file__).parent.parent
SHIPPED_MODEL = ROOT / "pretrained/cifar10_speedrun"
ROUNDS = 3

# glibc returns large blocks to the system, and pays for fresh pages at every step. We turn
# that off and ask for huge pages, so the tuned peer does too.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Worker:
    """A new process that calls `function(**arguments)`, which returns or yields JSON objects."""

    def __init__(
        self, function: Callable[..., Any], environment: dict[str, str] | None, **arguments: Any
    ) -> None:
        module = sys.modules[function.__module__].__spec__.name
        words = ("-m", "benchmarks.harness", module, function.__name__, json.dumps(arguments))
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *words],
            cwd=ROOT,
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def ask(self) -> dict[str, Any]:
        """The next result with the peak memory so far, or an error. Until asked, it is idle."""
        if self._process.poll() is None:
            print(file=self._process.stdin, flush=True)
            if line := self._process.stdout.readline():
                return json.loads(line)
        self._errors.seek(0)
        errors = self._errors.read().strip()
        print(errors[-2000:], file=sys.stderr)
        return {"error": errors.rpartition("\n")[2]}

    def close(self) -> None:
        self._process.communicate()
        self._errors.close()


def isolated(
    function: Callable[..., Any], environment: dict[str, str] | None = None, **arguments: Any
) -> dict[str, Any]:
    with contextlib.closing(Worker(function, environment, **arguments)) as worker:
        return worker.ask()


def warm_up(workers: Iterable[Worker]) -> None:
    """Has them all compile side by side, and drops their first results."""
    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        pool.map(Worker.ask, workers)


def in_turns(workers: dict[str, Worker]) -> dict[str, dict[str, Any]]:
    """Each worker's median round. They take turns, so that drift affects all alike."""
    rounds = [{name: worker.ask() for name, worker in workers.items()} for _ in range(ROUNDS)]
    for worker in workers.values():
        worker.close()
    return {
        name: sorted((each[name] for each in rounds), key=lambda row: row.get("seconds", 0))[
            ROUNDS // 2
        ]
        for name in workers
    }


def seconds(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def hardware() -> dict[str, Any]:
    import jax
    import torch

    from fgsm_jax import devices

    side = 2048 if devices.on_cpu() else 8192
    matrix = jax.numpy.ones((side, side), devices.training_precision(jax.devices()[0]))
    product = jax.jit(lambda x: x @ x)
    fastest = min(seconds(lambda: product(matrix).block_until_ready()) for _ in range(10))
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "devices": devices.describe(),
        "processor": f"{os.cpu_count()} cores of {(names or [platform.machine()])[0]}",
        "jax": jax.__version__,
        "torch": torch.__version__,
        "matmul_gflops": round(2 * side**3 / fastest / 1e9),
    }


class Results:
    """Rows by name, in a JSON file that is complete after each one."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path, self.rows = path, {}

    def add(self, name: str, row: Any) -> None:
        self.rows[name] = row
        print(name, json.dumps(row), flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.rows, indent=1) + "\n")


def _peak_gigabytes() -> float:
    """Of the accelerator if one was used, and otherwise of the process."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    if jax and (stats := jax.local_devices()[0].memory_stats()):
        return stats["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def _serve(module: str, name: str, arguments: str) -> None:
    answers, sys.stdout, rounds = sys.stdout, sys.stderr, None
    for _ in sys.stdin:
        result = rounds or getattr(importlib.import_module(module), name)(**json.loads(arguments))
        if inspect.isgenerator(result):
            rounds, result = result, next(result)
        peak = {"gigabytes": round(_peak_gigabytes(), 2)}
        print(json.dumps(result | peak), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
