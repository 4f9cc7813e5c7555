"""The benchmarks' JSON as Markdown."""

from collections.abc import Iterable
from typing import Any


def render(parts: dict[str, dict[str, Any]]) -> str:
    machines = [part.pop("hardware") for part in parts.values()]
    peak = max(machine["matmul_gflops"] for machine in machines)
    setups = {
        "{processor}; {devices}; jax {jax}, torch {torch}".format(**machine) for machine in machines
    }
    sections = [f"{'. '.join(setups)}. Matrix products peak at {peak} GFLOP/s.\n"]

    timed = [
        item
        for name in ("models", "methods", "parts", "attacks", "growth")
        for item in parts.get(name, {}).items()
    ]
    header = (
        "work",
        "ours, s",
        "tuned PyTorch, s",
        "ratio",
        "plain PyTorch, s",
        "peak GB, ours / tuned",
        "notes",
    )
    sections.append(_table(header, (_timed_row(name, row, peak) for name, row in timed)))

    for title, values in (
        item for name in ("costs", "waits", "evaluations") for item in parts.get(name, {}).items()
    ):
        rows = ((name, _number(value)) for name, value in values.items() if name != "gigabytes")
        sections.append(_table((title, ""), rows))
    for model, attacks in parts.get("verdicts", {}).items():
        rows = (
            (name, counts["ours"], ", ".join(map(str, counts["official"])))
            for name, counts in attacks.items()
            if isinstance(counts, dict)
        )
        sections.append(
            _table((f"{model}: robust images under", "ours", "official, by seed"), rows)
        )
    return "\n".join(sections)


def _timed_row(name: str, row: dict[str, Any], peak: float) -> tuple[Any, ...]:
    ours = row["ours"]
    fast = [row[mode] for mode in ("tuned", "compiled") if "seconds" in row.get(mode, {})]
    tuned = min(fast, key=lambda result: result["seconds"], default={})
    notes = [f"{mode} failed" for mode, result in row.items() if "error" in result]
    if "gflops" in ours and name.startswith("FGSM"):
        notes.append(f"{ours['gflops'] / peak:.0%} of peak")
    if "robust" in ours and tuned:
        notes.append(f"{ours['robust']} / {tuned['robust']} robust")
    return (
        name,
        _number(ours.get("seconds")),
        _number(tuned.get("seconds")),
        f"{tuned['seconds'] / ours['seconds']:.2f}x" if tuned and "seconds" in ours else "",
        _number(row.get("plain", {}).get("seconds")),
        " / ".join(
            f"{result['gigabytes']:.1f}" for result in (ours, tuned) if "gigabytes" in result
        ),
        ", ".join(notes),
    )


def _number(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else value or ""


def _table(header: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
