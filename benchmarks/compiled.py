"""Builds and counts the programs that H100s would run, on a machine that has none.

    python -m benchmarks.compiled
    python -m benchmarks.compiled --devices=8 --train=wrn+str2+smooth --attacks=autoattack

XLA's own GPU compiler runs. It needs jax-cuda12-plugin and jax-cuda12-pjrt at jaxlib's version,
which install with --no-deps, and ptxas. With `--hardware=tpu` the programs are only lowered.
The figures are counts for one step on one device, and not timings.
"""

import argparse
import functools
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "FGSM_JAX_AS_ACCELERATOR": "1"}
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

import fgsm_jax
from benchmarks import hlo
from fgsm_jax import devices, tracing
from fgsm_jax.evaluation import losses, scheduler, slots, suites
from fgsm_jax.evaluation.attack import Answer
from fgsm_jax.evaluation.jax_model import JaxModel
from fgsm_jax.training.engine import Engine

_BYTES_A_SECOND, _BFLOAT16_FLOPS = 3.35e12, 798e12
_MODELS = "fgsm,str2+smooth,resnet18,cvt,wrn+str2+smooth"
_METHODS = "fast,mask,pgd10,gradalign,gradnorm,weightnorm,nfgsm,nuat,pgi,liet,elle,trades,awp,muon"
_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_core: 233472
  shared_memory_per_block_optin: 232448
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "12.8.0" dnn_version: "9.10.0"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


class Program(NamedTuple):
    """The traced programs of `steps` steps, and the least time of one step's arithmetic."""

    name: str
    traced: list[Any]
    arithmetic_seconds: float
    steps: int = 1


def mesh_for(hardware: str, count: int) -> Mesh:
    cpus = jax.devices()
    if hardware == "tpu":
        return devices.mesh_of(cpus[:count])
    host = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x8")
    return devices.mesh_of(host.devices[:count])


def _trainer(presets: str, fields: dict[str, str]) -> tuple[Any, Any]:
    config = fgsm_jax.override(fgsm_jax.load_config(presets), {"data.augment": True} | fields)
    images, labels = np.zeros((1024, 32, 32, 3), np.uint8), np.arange(1024, dtype=np.int32) % 10
    data = fgsm_jax.load_data(config, (images, labels, images, labels))
    return fgsm_jax.make_trainer(config, data), data


def train_step(presets: str, fields: dict[str, str], mesh: Mesh) -> Program:
    trainer, data = _trainer(presets, fields)
    engine = Engine(trainer, data, mesh, seed=0, stream=True)
    seconds = tracing.operations(trainer.trace()[0]) / mesh.size / _BFLOAT16_FLOPS
    return Program(presets, [engine.trace()], seconds, engine.depth)


def attack_steps(presets: str, suite: list[str], mesh: Mesh, precision: str) -> Iterator[Program]:
    """A step of each attack at the default batch size: the model's passes, and its own work."""
    trainer, data = _trainer(presets, {})
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.network.shapes)
    images, labels = data.test.images.astype(np.float32), data.test.labels
    one_device = devices.mesh_of(jax.devices()[:1])
    model = JaxModel(fgsm_jax.Classifier(trainer.network, zeros), images, labels, one_device)
    model.mesh, count = mesh, model.batch_size * mesh.size
    model.forget_traces()

    def placed(tree: Any, spec: Any = devices.SPLIT) -> Any:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    threat = fgsm_jax.Threat("linf", np.float32(8 / 255))
    targets = np.zeros((len(labels), 9), int)
    problem = scheduler.Problem(model, {}, images, labels, targets, targets, threat, 0)
    rules = slots.Rules(threat, np.zeros(2, np.uint32), np.int32(1))
    weights, rules, choice = placed((model.weights, rules, np.int32(0)), devices.WHOLE)
    numbers = np.zeros((mesh.size, len(labels)), int)
    points, classes = placed(
        (jax.ShapeDtypeStruct((count, 32, 32, 3), np.float32), np.zeros(count, np.int32))
    )
    with jax.default_matmul_precision(precision):
        forward = model.forward_program.trace(weights, None, points)
        gradient = model.gradient_program(losses.BUILT_IN).trace(
            weights, None, choice, points, classes, classes
        )
    # TF32 runs at half the rate of bfloat16.
    a_pass = 2 * tracing.operations(forward.jaxpr) / _BFLOAT16_FLOPS

    for attack in dict.fromkeys(suites.stages(suite)):
        waiting = np.zeros((mesh.size, attack.runs(10), len(labels)), bool)
        work, findings = placed(scheduler.tables(attack, problem, images, numbers, waiting, False))
        rows, traced = placed(slots.idle_rows(attack, count, work, rules)), []
        for number, move in enumerate(attack.moves()):
            traced.append(gradient if move.loss else forward)
            answer = Answer(None, *placed(jax.tree.leaves(traced[-1].out_info)))
            advance = slots.advance(attack, number, mesh, False)
            traced.append(advance.trace(rows, findings, answer, work, rules))
        yield Program(
            attack.name, traced, a_pass * attack.passes_in_a_run / attack.length / attack.draws
        )


@functools.cache
def _compiled(traced: Any) -> tuple[list[hlo.Launch], int]:
    compiled = traced.lower().compile()
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return list(hlo.launches(compiled.as_text())), held + memory.temp_size_in_bytes


def count(program: Program, hardware: str) -> dict[str, Any]:
    if hardware == "tpu":
        text = "".join(each.lower(lowering_platforms=("tpu",)).as_text() for each in program.traced)
        return {
            "convolutions": text.count("stablehlo.convolution"),
            "collectives": text.count("stablehlo.all_reduce"),
        }
    parts, memory = zip(*map(_compiled, program.traced), strict=True)
    launches = [launch for part in parts for launch in part]
    kinds = [launch.kind for launch in launches]
    moved = sum(launch.bytes for launch in launches) / program.steps
    return {
        "launches": round(len(launches) / program.steps),
        "convolutions": round(kinds.count("convolution") / program.steps),
        "collectives": round(kinds.count("collective") / program.steps),
        "moved_gb": round(moved / 1e9, 2),
        "peak_gb": round(max(memory) / 1e9, 2),
        "bandwidth_ms": round(1e3 * moved / _BYTES_A_SECOND, 2),
        "arithmetic_ms": round(1e3 * program.arithmetic_seconds, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--hardware", choices=("h100", "tpu"), default="h100")
    parser.add_argument("--devices", default="1,8", help="counts from 1 to 8, with commas")
    parser.add_argument("--train", default=f"{_MODELS},{_METHODS}", help="presets, with commas")
    parser.add_argument(
        "--attacks", default="pgd-50-10,autoattack,race", help="on the first of those"
    )
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    flags = parser.parse_args()
    fields = dict(each.split("=") for each in flags.set)
    precision = "highest" if flags.hardware == "tpu" else "tensorfloat32"
    for size in map(int, flags.devices.split(",")):
        mesh, presets = mesh_for(flags.hardware, size), flags.train.split(",")
        training = (train_step(each, fields, mesh) for each in presets)
        attacks = (
            attack_steps(presets[0], flags.attacks.split(","), mesh, precision)
            if flags.attacks
            else ()
        )
        for program in itertools.chain(training, attacks):
            row = {"program": program.name, "devices": size} | count(program, flags.hardware)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
