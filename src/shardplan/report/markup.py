"""Tables as Markdown and LaTeX, in which users' names stay text."""

import re
from collections.abc import Callable, Sequence

from shardplan.planners.kind import Table

_MARKDOWN = re.compile(r"[\\`*_\[\]|~$&]")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They would extend a preceding \\.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{EN DASH}": "--",
    }
)


def printable(text: str) -> str:
    """The text on one line, without control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def is_numeric(table: Table) -> list[bool]:
    """For each column, whether it mostly holds figures, which are aligned right."""
    figure = re.compile(r"\d|-$")
    return [
        2 * sum(bool(figure.match(row[index])) for row in table.rows) > len(table.rows)
        for index in range(len(table.columns))
    ]


def to_markdown(table: Table) -> str:
    """A table under its title, with every cell escaped."""
    header, *rows = _lines(table, _escape_markdown, " | ")
    rule = " | ".join("--:" if numeric else "---" for numeric in is_numeric(table))
    body = "".join(f"| {line} |\n" for line in (header, rule, *rows))
    return f"## {_escape_markdown(table.title)}\n\n{body}"


def to_latex(table: Table) -> str:
    """A `tabular` that needs the package booktabs."""
    header, *rows = (line + r" \\" for line in _lines(table, _escape_latex, " & "))
    alignment = "".join("r" if numeric else "l" for numeric in is_numeric(table))
    lines = (
        f"% {printable(table.title)}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
    )
    return "\n".join(lines) + "\n"


def _lines(table: Table, escape: Callable[[str], str], separator: str) -> Sequence[str]:
    return [separator.join(map(escape, row)) for row in (table.columns, *table.rows)]


def _escape_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text)).replace("<", "&lt;").replace(">", "&gt;")


def _escape_latex(text: str) -> str:
    return printable(text).translate(_LATEX)
