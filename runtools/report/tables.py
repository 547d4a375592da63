"""Tables as Markdown, CSV and LaTeX."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runtools.report.stats import Estimate

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}"} | {c: f"\\{c}" for c in "&%$#_{}"}


def show(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, int):
        return f"{cell:,}"
    if isinstance(cell, str):
        return " ".join(cell.split())
    style = ",.0f" if abs(cell.value) >= 100 else ".1f" if abs(cell.value) >= 10 else ".2f"
    if 0 < abs(cell.value) < 0.1:  # a KL divergence or a rate must not read as 0.00
        style = ".2g"
    if cell.interval is None:
        return f"{cell.value:{style}}"
    low, high = cell.interval
    return f"{cell.value:{style}} ({low:{style}} to {high:{style}})"


def as_markdown(text: str) -> str:
    """Text that stays text. An underscore inside a word means nothing, and is left to be read."""
    marks = r"[\\|*<`\[~$]|&(?=#?\w+;)|\b_+|_+\b"
    return re.sub(marks, lambda found: "".join(f"\\{mark}" for mark in found[0]), text)


def markdown_table(header: list[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [" | ".join(as_markdown(show(cell)) for cell in row) for row in [header, *rows]]
    lines.insert(1, " | ".join("---" if isinstance(cell, str) else "--:" for cell in rows[0]))
    return "".join(f"| {line} |\n" for line in lines)


def latex_table(header: list[str], rows: Sequence[Sequence[Any]], caption: str) -> str:
    """For booktabs. The caption is a comment, to be moved to where a paper wants it."""
    escape = str.maketrans(LATEX)
    head, *body = (
        " & ".join(show(cell).translate(escape) for cell in row) + r" \\" for row in [header, *rows]
    )
    columns = "".join("l" if isinstance(cell, str) else "r" for cell in rows[0])
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", f"% {caption.translate(escape)}\n"])


class Table(NamedTuple):
    header: list[str]
    rows: Sequence[Sequence[Any]]  # of text, counts, estimates or None
    caption: str  # which says what the brackets are


def write_tables(stem: Path, *tables: Table) -> str:
    """The first also goes into a CSV file. It returns the Markdown."""
    markdown = "\n".join(f"{markdown_table(x.header, x.rows)}\n{x.caption}\n" for x in tables)
    stem.with_suffix(".md").write_text(markdown, encoding="utf-8")
    latex = "\n".join(latex_table(*table) for table in tables)
    stem.with_suffix(".tex").write_text(latex, encoding="utf-8")
    write_csv(stem, tables[0].header, tables[0].rows)
    return markdown


def write_csv(stem: Path, header: list[str], rows: Sequence[Sequence[Any]]) -> None:
    names = []
    for name, cell in zip(header, rows[0], strict=True):
        ends = [""] if isinstance(cell, str | int | float) else ["", " low", " high"]
        names += [csv_cells(name + end)[0] for end in ends]
    with stem.with_suffix(".csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [names, *([x for cell in row for x in csv_cells(cell)] for row in rows)]
        )


def csv_cells(cell: Any) -> list[Any]:
    if isinstance(cell, str):  # a spreadsheet would run some names as formulas
        return [f"'{cell}" if re.match(r"\s*[=+\-@]", cell) else cell]
    if isinstance(cell, Estimate):
        return [float(cell.value), *(["", ""] if cell.interval is None else cell.interval.tolist())]
    return ["", "", ""] if cell is None else [cell]
