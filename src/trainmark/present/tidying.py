"""Makes a report's blocks easier to read: cases get short names, and tables lose what tells nothing."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from trainmark.analysis.report import Report
from trainmark.plan.cases import case_id
from trainmark.present.document import Items, Table, plain, without_empty_columns
from trainmark.present.names import case_names

T = TypeVar("T")
# A path or an option that holds an id is one word, and so keeps it.
_WORD = re.compile(r"[^\s,;:()]*[^\s,;:().]")


def short_names(report: Report) -> dict[str, str]:
    """Return the name of each case by its id, and in a fleet also by its id without the host."""
    names = case_names(report.cases)
    if report.fleet:
        anywhere = case_names(report.cases, ("host", "partition"))
        for case in report.cases:
            names[case_id(case.workload, replace(case.axes, host=None, partition=None))] = anywhere[case.id]
    return names


def _renamed(text: T, names: dict[str, str]) -> T | str:
    if not isinstance(text, str):
        return text
    renamed = _WORD.sub(lambda word: names.get(word[0], word[0]), text)
    return text if renamed == text else renamed  # it may have a tone


def without_constant_columns(table: Table) -> list[Table | str]:
    """Return a table without the columns that are alike in every row, and a sentence with their values."""
    table = without_empty_columns(table)
    columns = list(zip(*table.rows, strict=True))
    constant = [n for n, column in enumerate(columns) if n and len(set(column)) == 1 and table.header[n]]
    if len(table.rows) < 2 or not constant or len(constant) == len(columns) - 1:
        return [table]
    kept = [n for n in range(len(columns)) if n not in constant]
    facts = "; ".join(f"{table.header[n].lstrip('>')} {plain(columns[n][0])}" for n in constant)
    return [
        Table([table.header[n] for n in kept], [[row[n] for n in kept] for row in table.rows]),
        f"In every row: {facts}.",
    ]


def tidied(
    blocks: Iterable[T], names: dict[str, str], keeps_columns: bool = False
) -> Iterator[T | Items | Table | str]:
    """Yield the sentences, lists and tables tidied, and any other block as it is. See `short_names`."""
    for block in blocks:
        if isinstance(block, Table):
            header = [_renamed(name.lstrip(">"), names) for name in block.header]
            header = [">" * old.startswith(">") + new for old, new in zip(block.header, header, strict=True)]
            rows = [[_renamed(cell, names) for cell in row] for row in block.rows]
            table = Table(header, rows)
            yield from [table] if keeps_columns else without_constant_columns(table)
        elif isinstance(block, Items):
            yield Items([_renamed(line, names) for line in block.lines])
        else:
            yield _renamed(block, names)
