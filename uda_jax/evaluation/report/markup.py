"""Builds HTML. All text is escaped, so that a class name or a path is never interpreted as markup."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image


class Markup(str):
    """A string that is already HTML. Any other string is escaped when it is put in an element."""


def printable(text: str, limit: int = 1000) -> str:
    """Replaces control characters and undecodable bytes, which a page cannot show.

    A text longer than `limit` is shortened in the middle.
    """
    text = "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(printable(part)) for part in parts))


def element(name: str, *children: str, **attributes: str) -> Markup:
    """Returns an HTML element. Write `class_` for the attribute `class`."""
    start = name + "".join(f' {key.rstrip("_")}="{joined([value])}"' for key, value in attributes.items())
    return Markup(f"<{start}>" if name == "img" else f"<{start}>{joined(children)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    body = (element("tr", *(element("td", cell) for cell in row)) for row in rows)
    whole = element("table", element("tr", *(element("th", cell) for cell in header)), *body)
    return element("div", whole, class_="table")


def image(content: bytes, kind: str, description: str) -> Markup:
    return element("img", src=Markup(f"data:image/{kind};base64,{base64.b64encode(content).decode()}"), alt=description)


def photo(pixels: np.ndarray, description: str) -> Markup:
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=90)
    return image(content.getvalue(), "jpeg", description)


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
