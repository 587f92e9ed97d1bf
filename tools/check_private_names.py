"""Fails on a private name of another library anywhere in the package but `_compat/`
and `_patches/`."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PRIVATE = re.compile(r"_[a-zA-Z]\w*|__internal__")
PRIVATE_MODULE = re.compile(r"(tensorflow\.(python|core)|(tf_)?keras\.src)\b")
STANDARD_LIBRARY = {"_exit", "_current_frames", "_replace", "_asdict"}


def private_names(source: str, package: str = "") -> Iterator[tuple[int, str]]:
    """Each line and name. A file may use private attributes that it or `package` defines."""
    nodes = list(ast.walk(ast.parse(source)))
    own = set(STANDARD_LIBRARY)
    suffixes = {part for n in nodes if isinstance(n, ast.JoinedStr) for part in n.values[1:]}
    nodes = [node for node in nodes if node not in suffixes]
    for node in (*nodes, *ast.walk(ast.parse(package))):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                own.add(name)
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.Constant(str(name)):
                if (PRIVATE.fullmatch(name) and name not in own) or PRIVATE_MODULE.match(name):
                    yield node.lineno, name
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                if PRIVATE_MODULE.match(name):
                    yield node.lineno, name


def base_modules(path: Path) -> str:
    """The source of the package's modules from which this file's classes inherit."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    bases = {ast.unparse(b) for n in nodes if isinstance(n, ast.ClassDef) for b in n.bases}
    modules = [
        Path(f"{node.module}".replace(".", "/") + ".py")
        for node in nodes
        if isinstance(node, ast.ImportFrom) and bases & {alias.name for alias in node.names}
    ]
    return "\n".join(each.read_text(encoding="utf-8") for each in modules if each.exists())


if __name__ == "__main__":
    found = [
        f"{path}:{line}: {name} is private, so its use belongs in _compat/ or _patches/"
        for path in sorted(Path("strategy_utils").rglob("*.py"))
        if not {"_compat", "_patches"} & set(path.parts)
        for line, name in private_names(path.read_text(encoding="utf-8"), base_modules(path))
    ]
    sys.exit("\n".join(found) or None)
