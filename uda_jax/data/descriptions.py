"""The texts that stand for the classes, for a backbone that can compare images with texts."""

import collections
import re
from collections.abc import Sequence

from uda_jax.data.classes import matcher
from uda_jax.data.stores import folder_at
from uda_jax.data.tables import as_label, read_table
from uda_jax.errors import InputError, under_key, unknown
from uda_jax.storage.files import located
from uda_jax.storage.spreadsheets import from_cell

_KEY = "data.class_descriptions"
_TEMPLATE = "this is a photo of a {}"
_FORM = "It must be a CSV file with a line that names the columns label and text."
_MOST_TEXTS = 10_000


def class_texts(table: str, classes: Sequence[str]) -> list[list[str]]:
    """Returns the texts of each class: those that the CSV file `table` gives it, or else a sentence with its name."""
    given = _read(table, classes) if table else {}
    return [given.get(name) or [_TEMPLATE.format(_in_words(name))] for name in classes]


def _in_words(name: str) -> str:
    """Turns `back_pack`, `BackPack` and `03-back-pack` into `back pack`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", re.sub(r"^\d+[._-]\s*(?=\D)", "", name))
    return " ".join(re.split(r"[\s_-]+", name)).lower()


def _read(name: str, classes: Sequence[str]) -> dict[str, list[str]]:
    path = located(_KEY, name)
    with under_key(_KEY):
        table = read_table(folder_at(path.parent), path.name, ["text"], ["label"])
    labels, descriptions = table.find(["label"]), table.find(["text"])
    if labels is None or descriptions is None:
        raise InputError(f"{_KEY}: {name} has no header. {_FORM}")
    if len(table.numbers) > _MOST_TEXTS:
        raise InputError(f"{_KEY}: {name} is too long, as the limit is {_MOST_TEXTS} lines. Give fewer texts.")
    match, texts = matcher(classes), collections.defaultdict(list)
    for number, label, description in zip(
        table.numbers, table.columns[labels], table.columns[descriptions], strict=True
    ):
        if description and not match(label := as_label(label)):
            raise unknown(f"class in {name}, line {number}:", label, classes)
        if description:
            texts[str(match(label))].append(" ".join(from_cell(description).split()))
    if not texts:
        raise InputError(f"{_KEY}: {name} describes no class. Add a line for each class whose name says too little.")
    return texts
