"""Parses the command line."""

import argparse
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fgsm_jax import kinds
from fgsm_jax.cli import commands, per_device
from fgsm_jax.config import fields, identity, loading, presets
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.config.presets import PRESETS
from fgsm_jax.errors import InputError, unknown
from fgsm_jax.experiment import revisit
from fgsm_jax.models import readings
from fgsm_jax.parts import Field
from fgsm_jax.version import __version__

_PROGRAM = "python -m fgsm_jax.main"
_FIELD_FLAG = "--config."
_RESUME_PLUGINS = "continue a run whose plug-ins cannot be compared with the present ones"
_SWITCHES = (kinds.switch, kinds.optional_switch, fields.augmentations)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The flags, with `command` to call and `overrides` by field name."""
    words, overrides = _split_overrides(argv)
    parsers = {
        "train": _train,
        "evaluate": _evaluate,
        "export": _export,
        "sweep": _sweep,
        "report": _report,
    }
    name = words.pop(0) if words and not words[0].startswith("-") else "train"
    if name not in parsers:
        raise unknown("command", name, parsers)
    parser = parsers[name]()
    if name == "train" and {"-h", "--help"} & set(words):
        parser.epilog = _plugin_help(words, overrides) + str(parser.epilog)
    return parser.parse_args(words, argparse.Namespace(overrides=overrides, argv=argv))


def _plugin_help(words: Sequence[str], overrides: Mapping[str, Any]) -> str:
    """The options of the plug-ins that this command line names."""
    partial = _Parser(add_help=False, allow_abbrev=False)
    partial.add_argument("--config", default="fgsm")
    config = loading.load_config(partial.parse_known_args(words)[0].config)
    own = fields.of_plugins(presets.to_flat(presets.override(config, overrides)))
    return "\n".join(["options of your plug-ins:", *_field_lines(own), "\n"]) if own else ""


def _field_lines(table: Mapping[str, Field]) -> list[str]:
    return [
        f"  {name}={identity.show(name, field.default)}\n"
        + textwrap.indent(textwrap.fill(field.meaning.replace("`", ""), 90), " " * 6)
        for name, field in table.items()
    ]


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    words, overrides, remaining = [], {}, list(argv)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith(_FIELD_FLAG):
            words.append(word)
            continue
        name, equals, value = word.removeprefix(_FIELD_FLAG).partition("=")
        # A plug-in's options are known only once the config has been read.
        if name not in FIELDS and not name.startswith(("data.", "model.", "method.", "train.")):
            raise unknown("config field", name, FIELDS)
        if not equals and remaining and not remaining[0].startswith("--"):
            value = remaining.pop(0)
        elif not equals:
            if name in FIELDS and FIELDS[name].kind not in _SWITCHES:
                raise InputError(f"{word} needs a value.")
            value = "true"
        overrides[name] = value
    return words, overrides


def _parser(
    name: str, description: str, example: str, sections: tuple[str, ...] = ("",)
) -> _Parser:
    shown = {field: spec for field, spec in FIELDS.items() if field.startswith(sections)}
    names = textwrap.fill(" ".join(PRESETS), initial_indent="  ", subsequent_indent="  ")
    epilog = [
        "config fields, set as --config.FIELD=VALUE:",
        *_field_lines(shown),
        f"\npresets, joined with +:\n{names}",
        f"\nexample:\n  {_PROGRAM} {example}",
    ]
    parser = _Parser(
        prog=_PROGRAM if name == "train" else f"{_PROGRAM} {name}",
        description=textwrap.fill(description, 80),
        epilog="\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(command=getattr(commands, name))
    return parser


def _add_hosts(parser: _Parser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--distributed", action="store_true", help="join a Slurm or Cloud TPU job")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or: the address of process 0")
    group.add_argument("--num-processes", type=int, metavar="N", help="with --coordinator")
    group.add_argument("--process-id", type=int, metavar="I", help="with --coordinator; from 0")


def _add_model(parser: _Parser, also: str = "") -> None:
    parser.add_argument(
        "model",
        help=f"a workdir, an export, hf://OWNER/REPO, or a PyTorch or safetensors checkpoint{also}",
    )
    group = parser.add_argument_group(
        "for a PyTorch checkpoint",
        "What is not stated is found from its batch-norm statistics, and what is stated is\n"
        "checked against them.",
    )
    group.add_argument(
        "--normalization",
        help=f"{', '.join(readings.NORMALIZATIONS)}, or MEAN/STD as 0.5,0.5,0.5/0.2,0.2,0.2",
    )
    group.add_argument(
        "--shortcut", choices=("raw", "activated"), help="the input of a block's shortcut"
    )
    group.add_argument("--image-size", type=int, help="the side of its images: the data's, or 32")
    group.add_argument("--weights", metavar="NAME", help="which set, if the file holds several")
    group.add_argument(
        "--accept-misfit",
        action="store_true",
        help="score it although the statistics do not fit the images, and record that",
    )


_IMPORT_FIELDS = tuple(f"model.{name}" for name in readings.MODEL_FIELDS)


def _train() -> _Parser:
    parser = _parser(
        "train",
        "Trains a model, or resumes, then evaluates it. The other commands are evaluate, export, "
        "sweep and report, each with its own --help.",
        "--config=wrn+str2+smooth --config.eps=16/255",
    )
    parser.add_argument(
        "--config",
        required=True,
        help="a Python file, presets joined with +, or a run's config.json",
    )
    parser.add_argument("--norm", help="short for --config.norm")
    parser.add_argument("--workdir", help="a folder or gs:// path; by default under runs/")
    parser.add_argument("--resume", action="store_true", help=_RESUME_PLUGINS)
    _add_hosts(parser)
    return parser


def _evaluate() -> _Parser:
    parser = _parser(
        "evaluate",
        "Attacks a stored model. The data, eps and suites default to those of its run.",
        "evaluate runs/str2_smooth --eps=4/255,8/255 --suite=apgd --config.eval.size=1000",
        (*revisit.FIELDS_OF_EVALUATION, "eval.", "data.validation_size", *_IMPORT_FIELDS),
    )
    _add_model(parser, "; or MODULE:FUNCTION, which returns any JAX or PyTorch model")
    parser.add_argument("--eps", help="one radius, or several with commas for a plot")
    parser.add_argument("--norm", help="linf or l2; by default the run's own")
    parser.add_argument("--suite", help="short for --config.eval.suites")
    parser.add_argument("--official", action="store_true", help="run the official AutoAttack")
    parser.add_argument(
        "--transfer-from", metavar="MODEL", help="attack with another model's gradients"
    )
    parser.add_argument(
        "--loss-surface", action="store_true", help="draw the loss around four images"
    )
    parser.add_argument(
        "--allow-masked-gradients",
        action="store_const",
        const="true",
        help="short for --config.eval.allow_masked_gradients",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="continue an unfinished evaluation of a PyTorch model, whose code must be unchanged",
    )
    parser.add_argument("--out", help="where results go; by default in the workdir, or under runs/")
    _add_hosts(parser)
    return parser


def _export() -> _Parser:
    parser = _parser(
        "export",
        "Writes a model as a folder that loads with only torch and safetensors.",
        "export runs/str2_smooth --out=exported",
        ("eval.checkpoint", "data.name", "data.dir", *_IMPORT_FIELDS),
    )
    _add_model(parser)
    parser.add_argument("--out", help="the folder to write; by default MODEL/export")
    return parser


def _sweep() -> _Parser:
    parser = _parser(
        "sweep",
        "Runs every run of a study that is not finished. Config fields apply to all of them.",
        "sweep configs/studies/table5.py --shard=0/4",
    )
    parser.add_argument("study", help="a Python file with get_study()")
    parser.add_argument(
        "--root", default="runs/studies", help="the folder of the runs (runs/studies)"
    )
    parser.add_argument(
        "--shard", default="0/1", metavar="I/N", help="take every Nth run, from run I"
    )
    parser.add_argument(
        per_device.FLAG, action="store_true", help="train one run at a time on each local GPU"
    )
    parser.add_argument("--resume", action="store_true", help=_RESUME_PLUGINS)
    parser.add_argument("--plan", action="store_true", help="show the plan and stop")
    return parser


def _report() -> _Parser:
    parser = _parser(
        "report",
        "Writes tables and figures of a study, given the flags of its sweep, or of any workdirs.",
        "report configs/studies/table5.py",
    )
    parser.add_argument("sources", nargs="+", help="a study file, or workdirs")
    parser.add_argument(
        "--root", default="runs/studies", help="the folder of the runs (runs/studies)"
    )
    parser.add_argument("--out", help="the folder to write; by default runs/reports/NAME")
    return parser
