"""The train step, with its batching and augmentation, here and in PyTorch."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import fgsm_jax
from benchmarks import harness
from fgsm_jax import devices, scratch
from fgsm_jax.studies import costs
from fgsm_jax.training.engine import Engine

_STEPS_PER_ROUND_ON_GPU = 50


def _setup(presets: str, fields: dict[str, Any], examples: int) -> tuple[Any, Any, Any]:
    config = fgsm_jax.override(fgsm_jax.load_config(presets), fields)
    images = np.random.default_rng(0).integers(0, 256, (examples, 32, 32, 3), np.uint8)
    labels = np.arange(examples) % 10
    if config.data.extra:
        config.data.extra = lambda: (images[::-1], labels)
    data = fgsm_jax.load_data(config, (images, labels, images[:10], labels[:10]))
    return config, data, fgsm_jax.make_trainer(config, data)


def _rounds(trainer: Any, data: Any, budget: float, stream: bool = False) -> Callable[[], float]:
    """Compiles, and returns a function that times steps as the training loop runs them.

    On a CPU a round takes about `budget` seconds.
    """
    engine = Engine(trainer, data, devices.mesh_of(), seed=0, stream=stream)
    state, step = engine.init(), 0

    def run(calls: int, count: int) -> float:
        def advance() -> None:
            nonlocal state, step
            for _ in range(calls):
                state, scalars = engine.advance(state, step, count)
                step += count
            jax.block_until_ready(scalars)

        return harness.seconds(advance) / (calls * count)

    run(1, 1)
    if engine.depth == 1:
        return lambda: run(2 if devices.on_cpu() else _STEPS_PER_ROUND_ON_GPU, 1)
    count = int(np.clip(round(budget / run(1, 1)), 1, engine.depth))
    return lambda: run(1, count)


def ours(
    presets: str,
    fields: dict[str, Any],
    budget: float,
    examples: int = 2560,
    profile: str | None = None,
) -> Iterator[dict[str, float]]:
    config, data, trainer = _setup(presets, fields, examples)
    config = fgsm_jax.override(config, {"train.epochs": 1, "monitor.size": 0})
    operations = costs.operations(config, data)[0] / examples * trainer.batch_size
    with scratch.reused():
        timed = _rounds(trainer, data, budget, bool(config.data.stream))
        if profile:
            with jax.profiler.trace(profile):
                timed()
        while True:
            seconds = timed()
            yield {"seconds": seconds, "gflops": round(operations / seconds / 1e9)}


@scratch.reused()
def relative(presets: list[str], fields: dict[str, Any], budget: float) -> dict[str, float]:
    """Step times over the first one's, taking turns so that drift affects all alike."""
    timers = {name: _rounds(*_setup(name, fields, 2560)[:0:-1], budget) for name in presets}
    rounds = [{name: timed() for name, timed in timers.items()} for _ in range(harness.ROUNDS)]
    return {
        name: statistics.median(each[name] / each[presets[0]] for each in rounds)
        for name in presets
    }


def pytorch(
    presets: str, fields: dict[str, Any], budget: float, mode: str
) -> Iterator[dict[str, float]]:
    """`plain` is what most scripts do. `tuned` and `compiled` are written to be fast."""
    import torch

    from benchmarks import torch_methods, torch_parts
    from fgsm_jax.bridge import exports, torch_model

    jax.config.update("jax_platforms", "cpu")
    _, data, trainer = _setup(presets, fields, 2560)
    device, tuned = "cuda" if torch.cuda.is_available() else "cpu", mode != "plain"
    layout = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = True
    network = torch_model.build(exports.describe(fgsm_jax.Classifier(trainer.network, {})))
    network.to(device, memory_format=layout)
    if "cvt" in presets:
        optimizer = torch.optim.AdamW(network.parameters(), 5e-4, fused=tuned)
    elif "muon" in presets:
        optimizer = torch_parts.Muon(network.parameters(), 1e-3, 1e-3)
    else:
        optimizer = torch.optim.SGD(network.parameters(), 1e-3, 0.9, weight_decay=5e-4, fused=tuned)
    model = torch.compile(network, mode="reduce-overhead") if mode == "compiled" else network

    home = device if tuned else "cpu"
    padded = torch.tensor(
        np.pad(data.train.images, ((0, 0), (4, 4), (4, 4), (0, 0)), "reflect"), device=home
    )
    labels, side = (
        torch.tensor(data.train.labels, device=home).long(),
        torch.arange(32, device=home),
    )
    method = next(
        (body for name, body in torch_methods.METHODS.items() if name == presets),
        torch_methods.fgsm,
    )
    size, state, counter = trainer.batch_size, {}, itertools.count()

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        rows, top, left = (
            torch.randint(high, (size, 1, 1), device=home) for high in (len(labels), 9, 9)
        )
        across = torch.where(torch.rand(size, 1, 1, device=home) < 0.5, side, 31 - side)
        x = padded[rows, top + side[:, None], left + across].to(device).permute(0, 3, 1, 2) / 255
        y = labels[rows.flatten()].to(device)
        if presets in torch_parts.AUGMENTATIONS:
            soft = torch.nn.functional.one_hot(y, 10).float()
            x, y = torch_parts.AUGMENTATIONS[presets](x, soft, lambda *shape: torch.rand(shape))
        context = torch_methods.Context(
            model,
            x.contiguous(memory_format=layout),
            y,
            draw=lambda *shape: torch.rand(shape, device=device),
            first_layer=lambda delta: network.conv1(delta / network.normalize.std),
            state=state,
            mean_colour=network.normalize.mean,
            step=next(counter),
        )
        with contextlib.ExitStack() as stack:
            with torch.autocast(device, torch.bfloat16, enabled=tuned and device == "cuda"):
                if presets == "awp":
                    fit = functools.partial(
                        context.fit, context.project(context.stepped(context.x))
                    )
                    stack.enter_context(torch_parts.perturbed_weights(network, fit))
                    torch.clear_autocast_cache()
                loss = fit() if presets == "awp" else method(context)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def timed(count: int) -> float:
        def advance() -> None:
            for _ in range(count):
                step()
            if device == "cuda":
                torch.cuda.synchronize()

        return harness.seconds(advance) / count

    count = _STEPS_PER_ROUND_ON_GPU
    first = timed(count if device == "cuda" else 1)
    if device == "cpu":
        count = int(np.clip(budget / first, 1, count))
    while True:
        yield {"seconds": timed(count)}


def workers(
    presets: str, fields: dict[str, Any], budget: float, modes: tuple[str, ...]
) -> dict[str, harness.Worker]:
    case = {"presets": presets, "fields": fields, "budget": budget}
    team = {"ours": harness.Worker(ours, None, **case)}
    for mode in modes:
        environment = {} if mode == "plain" else harness.KEEP_MEMORY
        team[mode] = harness.Worker(pytorch, environment, mode=mode, **case)
    return team
