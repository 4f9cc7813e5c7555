import jax
import pytest

from fgsm_jax import InputError, hosts


@pytest.fixture
def join_cluster(monkeypatch):
    """Returns the GPUs that a task with these Slurm variables asks JAX for."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))

    def get_device_ids(visible, **variables):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name.upper()}", str(value))
        hosts.join(None, None, None)
        return calls[-1]["local_device_ids"]

    return get_device_ids


@pytest.mark.parametrize(
    ("visible", "variables", "expected"),
    [
        ("0,1,2,3", {"step_tasks_per_node": "1(x2)", "localid": 0}, [0, 1, 2, 3]),
        ("0,1,2,3", {"step_tasks_per_node": "4(x2)", "localid": 3}, [3]),
        ("4,5,6,7", {"step_tasks_per_node": "4(x2),2", "nodeid": 2, "localid": 1}, [2, 3]),
        ("3", {"step_tasks_per_node": 4, "localid": 3, "gpus_per_task": 1}, [0]),
        ("2,3", {"step_tasks_per_node": 2, "localid": 1, "gpus_per_task": "h100:2"}, [0, 1]),
        ("0,1", {"step_tasks_per_node": 2, "localid": 1, "gpus_per_task": 1}, [1]),
        ("2,3", {"step_tasks_per_node": 2, "localid": 1, "gpus_on_node": 4}, [0, 1]),
        ("0,1", {}, None),
    ],
)
def test_every_allocated_gpu_goes_to_one_task(visible, variables, expected, join_cluster):
    assert join_cluster(visible, **variables) == expected


def test_gpus_that_would_idle_are_refused(join_cluster):
    with pytest.raises(InputError, match="4 GPUs cannot be divided evenly among its 3"):
        join_cluster("0,1,2,3", step_tasks_per_node=3)
