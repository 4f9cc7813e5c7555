"""Rules that hold for the repository as a whole."""

import ast
import inspect
import json
import re
import shutil

import numpy as np
import pytest

import fgsm_jax
from fgsm_jax.config.presets import PRESETS
from tests import config_page
from tests.support import ROOT

LAYERS = [
    {"main", "cli", "__init__"},
    {"studies"},
    {"experiment"},
    {"config"},
    {"training", "bridge"},
    {"evaluation"},
    {"methods", "models"},
    {"data"},
]


def test_imports_point_down_and_only_the_code_for_pytorch_imports_it():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "fgsm_jax").rglob("*.py"):
        home = path.relative_to(ROOT / "fgsm_jax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package, *inner = f"{getattr(node, 'module', '')}.{alias.name}".strip(
                        "."
                    ).split(".")
                    is_for_torch = home == "bridge" or path.name.startswith("torch_")
                    assert package != "torch" or is_for_torch, path
                    if package == "fgsm_jax" and inner[0] in depth.keys() - {home, "cli"}:
                        assert depth[inner[0]] > depth.get(home, len(LAYERS)), (path, inner)


def test_the_docs_cover_every_field_preset_and_public_name():
    assert config_page.PAGE.read_text() == config_page.text()
    methods, api = ((ROOT / f"docs/{page}.md").read_text() for page in ("methods", "api"))
    assert [name for name in PRESETS if f"`{name}`" not in methods] == []
    assert [name for name in fgsm_jax.__all__ if f"`{name}" not in api] == ["__version__"]


def test_the_api_page_gives_real_signatures():
    text = (ROOT / "docs/api.md").read_text()
    signatures = re.findall(r"^\| `(\w+)(\(.*?\))`", text, re.MULTILINE)
    assert len(signatures) > 12
    for name, shown in signatures:
        actual = inspect.signature(getattr(fgsm_jax, name))
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in actual.parameters.values()]
        assert shown == str(inspect.Signature(bare)), name


def test_the_shipped_card_is_that_of_its_export():
    from fgsm_jax.bridge import cards, exports

    directory = fgsm_jax.files.absolute(ROOT / "pretrained/cifar10_speedrun")
    export = exports.read(directory)
    assert (directory / "README.md").read_text() == cards.text(export.classifier, export.facts)
    assert f"## {export.facts['version']}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_docs_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


FORMATS = [ROOT / f"tests/formats/{n + 1}" for n in range(fgsm_jax.files.FORMAT_VERSION)]


@pytest.mark.parametrize("kind", ["workdir", "export"])
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_every_format_opens(folder, kind):
    expected = json.loads((folder / "logits.json").read_text())
    logits = fgsm_jax.load(folder / kind)(np.linspace(0, 1, 64).reshape(1, 8, 8, 1))
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_a_workdir_of_every_format_resumes(folder, tmp_path):
    workdir = shutil.copytree(folder / "workdir", tmp_path / "run")
    first_line = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[0])
    run = fgsm_jax.train(json.loads((workdir / "config.json").read_text())["config"], workdir)
    assert len(run.history) == 2 and run.history[0] == first_line
