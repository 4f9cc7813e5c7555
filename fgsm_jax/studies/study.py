"""What a study is: labelled configs, each run with several seeds."""

import dataclasses
import itertools
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from fgsm_jax.config import identity, loading, presets
from fgsm_jax.config.fields import FIELDS, find_unused_options
from fgsm_jax.config.resolve import resolve
from fgsm_jax.errors import InputError, unknown
from fgsm_jax.training import monitor


class Row(NamedTuple):
    """One line of a table.

    Attributes:
        published: The key of its published figures, if it has any.
        swept: The fields that `cross` set for this row.
        series: The label without those fields.
        seeds: Its own seeds, if they are not the study's.
    """

    label: str
    config: ConfigDict
    published: str | None = None
    swept: Mapping[str, Any] = {}
    series: str | None = None
    seeds: Sequence[int] | None = None


@dataclasses.dataclass(frozen=True)
class Study:
    """What a study file's `get_study()` returns.

    Attributes:
        curve: The value of metrics.jsonl to plot against the epoch. By default it is the
            monitor's PGD accuracy, or the loss if there is no monitor.
        against: A swept field of numbers to plot the final accuracy against.
        maths: Whether `$...$` in a label is mathematics, in the figures and the LaTeX table.
        landmarks: Whether to plot the final accuracy against training compute, beside published
            recipes for CIFAR-10 at eps 8/255.
    """

    title: str
    rows: Sequence[Row]
    seeds: Sequence[int] = (0, 1, 2)
    curve: str | None = None
    against: str | None = None
    maths: bool = False
    landmarks: bool = False

    def configs(self, row: Row) -> list[ConfigDict]:
        """The resolved config of each of a row's runs."""
        seeds = row.seeds or self.seeds
        return [resolve(presets.override(row.config, {"seed": seed})) for seed in seeds]


def cross(
    configs: Mapping[str, str | ConfigDict],
    values: Mapping[str, Sequence[Any]] | None = None,
    *,
    fields: Mapping[str, Any] | None = None,
    published: str | None = None,
    seeds: Sequence[int] | None = None,
) -> list[Row]:
    """A row for each config and each combination of values.

    Args:
        configs: By label: a config, a config file, or presets joined with `+`.
        values: The values to try, by dotted field name.
        fields: Set in every row.
        published: The table whose published figures go beside rows with the same labels.
        seeds: The seeds of these rows, if they are not the study's.
    """
    values, rows = values or {}, []
    unknown_fields = set(values)
    for series, source in configs.items():
        base = source if isinstance(source, ConfigDict) else loading.load_config(source)
        base = presets.override(base, {k: v for k, v in (fields or {}).items() if k not in values})
        made = []
        for combination in itertools.product(*values.values()):
            chosen = dict(zip(values, combination, strict=True))
            config = presets.override(base, {k: v for k, v in chosen.items() if k in FIELDS})
            chosen = {k: v for k, v in chosen.items() if presets.has_field(config, k)}
            config = presets.override(config, chosen)
            swept = {name: presets.to_flat(config)[name] for name in chosen}
            # A baseline without a plug-in's option gets one row, not one for each value.
            if swept in made:
                continue
            made.append(swept)
            unknown_fields -= swept.keys()
            words = (f"{k.rpartition('.')[2]} {identity.show(k, v)}" for k, v in swept.items())
            label = ", ".join([series, *words])
            rows.append(
                Row(label, config, published and f"{published}: {label}", swept, series, seeds)
            )
    for name in unknown_fields:
        raise unknown("config field", name, FIELDS)
    return rows


def load(path: pathlib.Path, overrides: Mapping[str, Any]) -> Study:
    """Reads a study file, and applies `overrides` to every run."""
    study = loading.call_file(path, "get_study")
    if not isinstance(study, Study) or not study.rows or not study.seeds:
        raise InputError(f"get_study() in {path} must return a Study with rows and seeds.")
    if swept := [name for name in overrides if any(name in row.swept for row in study.rows)]:
        raise InputError(f"This study sweeps {swept[0]}, so --config.{swept[0]} cannot be set.")
    seeds = [overrides["seed"]] if "seed" in overrides else study.seeds
    common = {name: value for name, value in overrides.items() if name in FIELDS}
    bases = [presets.override(row.config, common) for row in study.rows]
    for name in overrides.keys() - FIELDS.keys():
        if not any(presets.has_field(config, name) for config in bases):
            raise unknown("config field", name, FIELDS)

    def changed(config: ConfigDict) -> ConfigDict:
        """A plug-in's option is set in the rows that have it."""
        base = presets.override(config, common)
        own = {name: value for name, value in overrides.items() if presets.has_field(base, name)}
        return presets.override(base, own)

    own_seeds: dict[str, Any] = {"seeds": None} if "seed" in overrides else {}
    study = dataclasses.replace(
        study,
        rows=[row._replace(config=changed(row.config), **own_seeds) for row in study.rows],
        seeds=tuple(dict.fromkeys(presets.checked("seed", seed) for seed in seeds)),
    )
    _check_options_are_used(study, overrides)
    _check_figures(study)
    return study


def _check_options_are_used(study: Study, overrides: Mapping[str, Any]) -> None:
    """Refuses a flag or a swept field that is the option of a part that no row has."""
    unused = {*overrides, *(name for row in study.rows for name in row.swept)}
    for row in study.rows:
        unused &= find_unused_options(presets.to_flat(row.config))
    if unused:
        raise InputError(f"{min(unused)} would have no effect, since no row of this study uses it.")


def _check_figures(study: Study) -> None:
    """Refuses now what would otherwise fail, or come out empty, after the whole sweep."""
    if study.against is not None:
        values = [row.swept[study.against] for row in study.rows if study.against in row.swept]
        if not values:
            raise unknown("swept field", study.against, {"": 0, **study.rows[0].swept})
        if others := [value for value in values if not isinstance(value, int | float)]:
            raise InputError(
                f"against={study.against!r} needs a field whose values are numbers, and one is "
                f"{others[0]!r}. Leave it out: the table compares such rows."
            )
    is_monitored = any(resolve(row.config).monitor.size for row in study.rows)
    if study.curve in monitor.METRICS and not is_monitored:
        raise InputError(f"curve={study.curve!r} is logged only with a monitor.size above 0.")
    if study.maths:
        from matplotlib.mathtext import MathTextParser  # Matplotlib is slow to import.

        for row in study.rows:
            try:
                MathTextParser("path").parse(row.label)
            except ValueError as error:
                cause = str(error).strip().splitlines()[-1]
                raise InputError(f"The label {row.label!r} is not valid maths: {cause}") from error


def published_figures(key: str | None) -> Mapping[str, float]:
    """Percentages by suite, or `seconds` an epoch, as their authors report them."""
    table, _, label = (key or "").partition(": ")
    return published_table(table).get(label, {})


def published_table(name: str) -> Mapping[str, Mapping[str, float]]:
    tables = json.loads(pathlib.Path(__file__).with_name("published.json").read_bytes())
    return tables.get(name, {}).get("rows", {})
