"""`make bench`: times every feature beside its peer, and writes one table.

Each part leaves a JSON file in --out, and the table is made from all that are there.
"""

import argparse
import itertools
import json
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks import attacks, harness, reference_models, steps, table, torch_methods, waits
from fgsm_jax.data import sources

Rows = Iterator[tuple[str, Any]]
Case = tuple[str, dict[str, Any], tuple[str, ...]]
"""Presets, fields, and the forms of PyTorch to time besides the tuned one."""

_ROWS_AT_ONCE = 9
_TINY = {"model.width": 8, "model.blocks": "1,1", "train.batch_size": 16}


class Bench:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.hardware = harness.isolated(harness.hardware)
        self.on_cpu, self.tiny = self.hardware["devices"].startswith("cpu"), flags.tiny
        self.budget = 0.1 if self.tiny else 2
        self.wanted = re.compile(flags.rows).search
        self.sources = {"data_dir": flags.data_dir, "references": flags.references}

    def fields(self, wanted: dict[str, Any], presets: str = "") -> dict[str, Any]:
        return (
            wanted | _TINY | ({"model.blocks": 1} if "cvt" in presets else {})
            if self.tiny
            else wanted
        )

    def timed_steps(self, cases: dict[str, Case]) -> Rows:
        # A GPU would idle for most of the time if its rows compiled one after another.
        at_once = 1 if self.on_cpu else _ROWS_AT_ONCE
        waiting = (case for case in cases.items() if self.wanted(case[0]))
        while teams := {
            name: steps.workers(
                presets, self.fields(fields, presets), self.budget, ("tuned", *more)
            )
            for name, (presets, fields, more) in itertools.islice(waiting, at_once)
        }:
            if not self.on_cpu:
                harness.warm_up(worker for team in teams.values() for worker in team.values())
            for name, team in teams.items():
                yield name, harness.in_turns(team)

    def models(self) -> Rows:
        modes = ("plain",) if self.on_cpu else ("compiled", "plain")
        names = {
            "PreActResNet-18": "fgsm",
            "WideResNet-34-10": "wrn",
            "WideResNet-34-10, Str2 + Smooth": "wrn+str2+smooth",
            "PreActResNet-18, Str2 + Smooth": "str2+smooth",
            "ResNet-18": "resnet18",
            "CVT-7/4": "cvt",
        }
        cases = {
            f"FGSM step, {name}, batch 128": (presets, {}, modes[:-1] if position else modes)
            for position, (name, presets) in enumerate(names.items())
        }
        for width, size in ((16, 32), (40, 100), (96, 48)):
            fields = {"model.width": width, "train.batch_size": size}
            cases[f"FGSM step, PreActResNet-18 of width {width}, batch {size}"] = "fgsm", fields, ()
        return self.timed_steps(cases)

    def methods(self) -> Rows:
        fields = {"train.batch_size": (size := 32 if self.on_cpu else 128)}
        return self.timed_steps(
            {
                f"`{name}` step, PreActResNet-18, batch {size}": (name, fields, ())
                for name in torch_methods.METHODS
            }
        )

    def parts(self) -> Rows:
        fields = {"train.batch_size": (size := 32 if self.on_cpu else 128)}
        cases = {
            f"FGSM step with `{name}`, PreActResNet-18, batch {size}": (name, fields, ())
            for name in ("awp", "cutout", "cutmix", "idbh", "muon")
        }
        # PyTorch's side draws random rows from one array, which is all that extra data adds.
        streamed = fields | {"data.extra": "generated", "data.stream": True}
        cases[f"FGSM step with streamed extra data, batch {size}"] = "fgsm", streamed, ()
        return self.timed_steps(cases)

    def costs(self) -> Rows:
        names = ["fgsm", "mask", "mask_fixed", "weightnorm", "smooth", "gradnorm"]
        arguments = {"presets": names, "fields": self.fields({}), "budget": self.budget}
        yield "Step time over FGSM's, batch 128", harness.isolated(steps.relative, **arguments)

    def attacks(self) -> Rows:
        # A CPU times each attack alone on a narrow network, to spare hours.
        parts, whole = ("pgd-50-10", "apgd-ce", "apgd-t", "fab-t", "square"), "autoattack"
        with tempfile.TemporaryDirectory() as narrow:
            if self.on_cpu:
                fields = self.fields({"model.width": 16, "data.train_size": 3200})
                fields |= {"data.dir": self.sources["data_dir"]}
                harness.isolated(_train, fields=fields, folder=narrow)
            shipped = "the speedrun's model", str(harness.SHIPPED_MODEL)
            on_cpu = (
                (*shipped, 250, ("pgd-50-10", whole)),
                ("PreActResNet-18 of width 16", narrow, 32, parts),
            )
            for name, model, count, suites in (
                on_cpu if self.on_cpu else [(*shipped, 500, (whole, *parts))]
            ):
                count = 2 if self.tiny else count
                for suite in suites:
                    if self.wanted(title := f"{suite}, {name}, {count} images"):
                        row = attacks.compare(suite, model=model, count=count, **self.sources)
                        yield title, row
        if self.sources["references"]:
            count = 2 if self.tiny else 250
            row = attacks.compare(
                "autoattack", model="cifar10_resnet2b", count=count, **self.sources
            )
            yield f"autoattack, a public model as a plain function, {count} images", row

    def waits(self) -> Rows:
        for name, width in (("PreActResNet-18", 64), ("width 16", 16)):
            fields = self.fields({"model.width": width}) | {"data.dir": self.sources["data_dir"]}
            yield f"Command line, {name}, seconds", harness.isolated(waits.commands, fields=fields)
        fields = self.fields({}) | {"data.dir": self.sources["data_dir"]}
        images = 1000 if self.tiny else 10_000
        yield (
            "Python, PreActResNet-18, seconds",
            harness.isolated(waits.calls, fields=fields, images=images),
        )

    def evaluations(self) -> Rows:
        for count in (2,) if self.tiny else (10, 100) if self.on_cpu else (100, 10_000):
            with tempfile.TemporaryDirectory() as empty_cache:
                row = harness.isolated(
                    waits.evaluations,
                    {"XDG_CACHE_HOME": empty_cache},
                    data_dir=self.sources["data_dir"] or str(sources.cache_in(None)),
                    count=count,
                )
            yield f"The speedrun's model, {count} images, seconds", row

    def growth(self) -> Rows:
        fields = self.fields({"model.width": 16})
        for examples, stream in ((5000, False), (50_000, False), (50_000, True)):
            arguments = {
                "presets": "fgsm",
                "fields": fields | {"data.stream": stream},
                "budget": self.budget,
            }
            name = f"FGSM step, width 16, {examples} {'streamed' if stream else 'resident'} images"
            yield name, {"ours": harness.isolated(steps.ours, examples=examples, **arguments)}
        for count in (100, 1000) if self.sources["references"] else ():
            problem = {"model": "cifar10_resnet2b", "count": count, **self.sources}
            yield (
                f"apgd-ce, a public model, {count} images",
                {"ours": harness.isolated(attacks.ours, suite="apgd-ce", **problem)},
            )

    def verdicts(self) -> Rows:
        for name in reference_models.NAMES if self.sources["references"] else ():
            yield (
                name,
                harness.isolated(
                    attacks.verdicts, name=name, count=4 if self.tiny else None, **self.sources
                ),
            )


PARTS = (
    "models",
    "methods",
    "parts",
    "costs",
    "attacks",
    "waits",
    "evaluations",
    "growth",
    "verdicts",
)


def _train(fields: dict[str, Any], folder: str) -> dict[str, Any]:
    import fgsm_jax

    quick = {
        "monitor.size": 0,
        "eval.suites": "",
        "eval.size": 100,
        "train.epochs": 1,
        "train.batch_size": 64,
    }
    return fgsm_jax.train(
        fgsm_jax.override(fgsm_jax.compose("fast"), fields | quick), folder
    ).results


def add_flags(parser: argparse.ArgumentParser) -> None:
    def absolute(path: str) -> str:
        return str(pathlib.Path(path).absolute())

    parser.add_argument(
        "--rows", default="", help="a regular expression: the steps or attacks to time"
    )
    parser.add_argument("--out", type=pathlib.Path, default=harness.ROOT / "benchmarks/out")
    parser.add_argument(
        "--data-dir", type=absolute, help="where CIFAR-10 is; by default it is downloaded"
    )
    parser.add_argument(
        "--references", type=absolute, help="the folder of reference_models.py's models"
    )
    parser.add_argument("--tiny", action="store_true", help="rehearse at a tiny size")


def run(parts: list[str], flags: argparse.Namespace) -> None:
    bench = Bench(flags)
    for part in parts:
        results = harness.Results(flags.out / f"{part}.json")
        results.add("hardware", bench.hardware)
        for name, row in getattr(bench, part)():
            results.add(name, row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", default=",".join(PARTS), help="%(default)s; or none for the table alone"
    )
    add_flags(parser)
    flags = parser.parse_args()
    if parts := [part for part in flags.parts.split(",") if part != "none"]:
        run(parts, flags)
    paths = {part: flags.out / f"{part}.json" for part in PARTS}
    text = table.render(
        {part: json.loads(path.read_text()) for part, path in paths.items() if path.exists()}
    )
    (flags.out / "table.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
