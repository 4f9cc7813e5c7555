"""Splits a sweep over this host's GPUs, with a process for each."""

import os
import subprocess
import sys
from collections.abc import Sequence

import jax

from fgsm_jax import console, devices
from fgsm_jax.errors import InputError, RunError

FLAG = "--per-device"


def sweep(argv: Sequence[str], shard: tuple[int, int]) -> None:
    """Runs the command line `argv` on each device, for that device's part of `shard`."""
    own = dict(os.environ)
    # This process only counts the GPUs, and leaves their memory to the others.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    devices.check_platform()
    if jax.default_backend() == "tpu":
        raise InputError(f"{FLAG} is for GPUs. On a TPU, each run uses all of the host's chips.")
    count = jax.local_device_count()
    visible = own.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    command = [sys.executable, "-m", "fgsm_jax.main", *(word for word in argv if word != FLAG)]
    console.say(f"Running {count} shards, one on each device.")
    workers = [
        subprocess.Popen(
            [*command, f"--shard={shard[0] + shard[1] * number}/{shard[1] * count}"],
            env=own
            | {"CUDA_VISIBLE_DEVICES": visible[number % len(visible)], "JAX_NUM_CPU_DEVICES": "1"},
            # A Ctrl-C reaches them once, from here. A second signal would stop them from saving.
            process_group=0,
        )
        for number in range(count)
    ]
    try:
        failed = [str(number) for number, worker in enumerate(workers) if worker.wait()]
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()
    if failed:
        raise RunError(f"The sweep failed on device {', '.join(failed)}. Its messages are above.")
