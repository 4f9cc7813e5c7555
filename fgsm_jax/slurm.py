"""Divides a node's GPUs among its Slurm tasks. JAX alone takes only GPU `SLURM_LOCALID`."""

import re
from collections.abc import Mapping

from fgsm_jax.errors import InputError


def select_local_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this task's GPUs as indices into its visible ones, or None to leave it to JAX."""
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    task_counts = environment.get("SLURM_STEP_TASKS_PER_NODE")
    if not (visible and task_counts) or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    gpu_count = len(visible.split(","))
    # Slurm writes the counts 4, 4 and 3 as "4(x2),3".
    task_count = [
        int(count)
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", task_counts)
        for _ in range(int(repeats or 1))
    ][int(environment.get("SLURM_NODEID", 0))]
    # --gpus-per-task and --gpu-bind show a task only its own GPUs. The former may be TYPE:COUNT.
    per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", gpu_count))
    if per_task == str(gpu_count) or gpu_count < on_node or gpu_count == 1:
        return list(range(gpu_count))
    if gpu_count % task_count:
        raise InputError(
            f"This node's {gpu_count} GPUs cannot be divided evenly among its {task_count} Slurm "
            "tasks. Use --ntasks-per-node=1, or one task for each GPU."
        )
    first = int(environment.get("SLURM_LOCALID", 0)) * gpu_count // task_count
    return list(range(first, first + gpu_count // task_count))
