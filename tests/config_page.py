"""Writes docs/config.md from the table of fields: `python -m tests.config_page`."""

from fgsm_jax.config import identity
from fgsm_jax.config.fields import FIELDS
from tests.support import ROOT

PAGE = ROOT / "docs/config.md"
INTRODUCTION = """# Config fields

Set a field as `--config.train.epochs=30` on the command line, or as `config.train.epochs = 30` in
Python. In a flag, a list is written with commas, and an empty one as `--config.eval.suites=`.
The defaults are the paper's recipe, and [presets](methods.md) change several fields at once. A
[plug-in](extending.md#options) adds fields of its own.

| field | default | meaning |
| --- | --- | --- |
"""


def text():
    def shown(name, value):
        values = value if isinstance(value, tuple) else [value]
        rounded = [
            round(each, 4) if isinstance(each, float) and name != "eps" else each for each in values
        ]
        return ",".join(identity.show(name, each) for each in rounded) or "()"

    rows = (
        f"| `{name}` | {shown(name, field.default)} | {field.meaning} |\n"
        for name, field in FIELDS.items()
    )
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(text())
