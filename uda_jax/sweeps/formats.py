"""A table as Markdown and as LaTeX, in which users' names stay text."""

import re

from uda_jax.sweeps.table import Table

_IN_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}
    | {"[": "{[}", "*": "{*}"}  # At the start of a line, these would be options of the line break before.
    | {"±": r"$\pm$", "→": r"$\to$"}
)


def as_markdown(table: Table) -> str:
    rows = [list(map(_for_markdown, row)) for row in (table.header, *table.lines)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([*lines, "", *map(_for_markdown, table.notes), ""])


def as_latex(table: Table) -> str:
    """It needs no package."""
    header, *lines = (" & ".join(map(_for_latex, row)) + r" \\" for row in (table.header, *table.lines))
    caption = rf"\caption{{{_for_latex(' '.join(table.notes))}}}"
    tabular = [
        rf"\begin{{tabular}}{{l{'c' * (len(table.header) - 1)}}}",
        r"\hline",
        header,
        r"\hline",
        *lines,
        r"\hline",
    ]
    return "\n".join([r"\begin{table*}", r"\centering", caption, *tabular, r"\end{tabular}", r"\end{table*}", ""])


def _for_markdown(text: str) -> str:
    # Within a word, an underscore is plain text.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _for_latex(text: str) -> str:
    return " ".join(text.split()).translate(_IN_LATEX)
