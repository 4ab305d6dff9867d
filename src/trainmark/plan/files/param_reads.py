"""Finds the params that a workload file reads, from its source and without running it.

So a wrong name is refused on a login node too. A trial still has to show that it read each of its params.
"""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ParamReads:
    """The calls of `param` in a workload file and in the modules beside it that it imports."""

    defaults: dict[str, list[Any]]  # by name: those of its defaults that are written as literals
    is_complete: bool  # false if it may also read names that its source does not show

    def may_read(self, name: str) -> bool:
        return name in self.defaults or not self.is_complete


def _imported_files(tree: ast.AST, importer: Path, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        dots, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        for alias in node.names:
            place = Path(os.path.normpath(importer.joinpath(*[".."] * dots))) if dots else folder
            for part in filter(None, f"{module}.{alias.name}".split(".")):
                yield from filter(os.path.isfile, (place / f"{part}.py", place / part / "__init__.py"))
                place /= part


def _trees(path: Path) -> Iterator[ast.AST | None]:
    """Yield the syntax tree of the file and of each local module, or None for one that cannot be read."""
    files = [path]
    for file in files:
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            yield None
            continue
        files += [new for new in dict.fromkeys(_imported_files(tree, file, path.parent)) if new not in files]
        yield tree


def _argument(call: ast.Call, position: int, keyword: str) -> list[Any]:
    """Return a list of the argument's value if it is a literal, and an empty list otherwise."""
    given = [
        *call.args[position : position + 1],
        *(each.value for each in call.keywords if each.arg == keyword),
    ]
    try:
        return [*map(ast.literal_eval, given)]
    except (ValueError, TypeError):
        return []


def _last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def _is_param(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "param"


def find_reads(path: str) -> ParamReads:
    """Return the params that a workload file reads."""
    trees = list(_trees(Path(path)))
    nodes = [node for tree in trees if tree for node in ast.walk(tree)]
    defaults: dict[str, list[Any]] = {}
    unexplained = sum(map(_is_param, nodes))  # such as a call with a computed name, or an alias
    for call in nodes:
        if isinstance(call, ast.Call) and _is_param(call.func):
            for name in _argument(call, 0, "name"):
                defaults.setdefault(str(name), []).extend(_argument(call, 1, "default"))
                unexplained -= 1
    # Otherwise its base class is in an installed package, whose source was not read.
    shows_base = any(
        "Workload" in map(_last_name, node.bases) for node in nodes if isinstance(node, ast.ClassDef)
    )
    return ParamReads(defaults, is_complete=all(trees) and shows_base and not unexplained)
