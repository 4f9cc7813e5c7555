"""Reads the classes of a flat directory of images from a CSV file."""

import csv
import io
import pathlib
import re
from collections.abc import Iterator, Sequence

from fgsm_jax import console
from fgsm_jax.errors import InputError

_LABEL_HEADER = re.compile(
    r"(true.?)?(label|class|target|category|synset)|predictionstring", re.IGNORECASE
)
# Kaggle's ImageNet keeps LOC_val_solution.csv four levels above ILSVRC/Data/CLS-LOC/val.
_MAX_PARENT_LEVELS = 4


def read_labels(split: pathlib.Path, images: Sequence[pathlib.Path]) -> list[str] | None:
    """Returns each image's class name, or None if no CSV file lists the images of `split`."""
    for paths in _list_candidates(split):
        tables = {path: labels for path in paths if (labels := _read_table(path, images))}
        if len(set(map(tuple, tables.values()))) > 1:
            raise InputError(f"{' and '.join(map(str, tables))} give different labels. Keep one.")
        if tables:
            console.say(f"The labels of {split} are read from {next(iter(tables))}.")
            return next(iter(tables.values()))
    return None


def has_candidates(split: pathlib.Path) -> bool:
    return any(_list_candidates(split))


def _list_candidates(split: pathlib.Path) -> Iterator[list[pathlib.Path]]:
    """CSV files in `split`, and then those named for it in each parent, the nearest first."""
    for level, directory in enumerate([split, *split.absolute().parents[:_MAX_PARENT_LEVELS]]):
        word = f"(?<![a-z]){re.escape(split.name)}(?![a-z])"
        pattern = ("", f"{word}|^labels$", word)[min(level, 2)]
        yield [
            path
            for path in sorted(directory.glob("*.[cC][sS][vV]"))
            if re.search(pattern, path.stem, re.IGNORECASE)
            # A submission has placeholders or a model's predictions, and not the true labels.
            and not re.search(r"^\.|submission|pred", path.name, re.IGNORECASE)
        ]


def _read_table(path: pathlib.Path, images: Sequence[pathlib.Path]) -> list[str] | None:
    rows = _read_rows(path)
    # An image may be listed by its file name, with or without the extension or a directory.
    indices = {key: index for index, image in enumerate(images) for key in (image.stem, image.name)}

    def find_image(cell: str) -> int | None:
        return indices.get(cell.replace("\\", "/").rpartition("/")[2])

    columns = list(zip(*rows, strict=True))
    matches = [len({find_image(cell) for cell in column} - {None}) for column in columns]
    if len(columns) < 2 or not max(matches):
        return None
    header = rows[0]
    named = [at for at, title in enumerate(header) if _LABEL_HEADER.match(title)]
    # Numeric labels or row numbers can equal the names of images, so a header decides a tie.
    best = [at for at, count in enumerate(matches) if count == max(matches)]
    file_column = min(best, key=lambda at: (at in named, not header[at]))
    has_header = find_image(header[file_column]) is None and "." not in header[file_column]
    others = [at for at in range(len(header)) if at != file_column]
    label_columns = [at for at in others if at in named] if has_header else others
    if len(label_columns) != 1:
        raise InputError(
            f"{path} needs one column of file names and one named label, and has {header}."
        )
    # Kaggle's PredictionString is a class followed by the coordinates of its box.
    has_boxes = header[label_columns[0]].lower() == "predictionstring"
    labels: dict[int, str] = {}
    for name, label in zip(columns[file_column], columns[label_columns[0]], strict=True):
        label = label.partition(" ")[0] if has_boxes else label
        index = find_image(name)
        if index is not None and label and labels.setdefault(index, label) != label:
            raise InputError(f"{path} gives {name} two classes: {labels[index]} and {label}.")
    if missing := [image.name for index, image in enumerate(images) if index not in labels]:
        raise InputError(f"{path} gives no class for {missing[0]}.")
    return [labels[index] for index in range(len(images))]


def _read_rows(path: pathlib.Path) -> list[list[str]]:
    """The rows that are not blank, padded to one length, without columns that are all blank."""
    try:
        text = path.read_text("utf-8-sig")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a UTF-8 CSV file: {error}.") from error
    used = sorted({at for row in rows for at, cell in enumerate(row) if cell})
    return [[row[at] if at < len(row) else "" for at in used] for row in rows if any(row)]
