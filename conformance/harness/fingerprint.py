"""A fingerprint of a case's inputs and bound, taken from the code that makes them.

Hashing the tensors would give a case that stops early, or that a card declines, another fingerprint than the same case
passing, and so hide exactly the changes that sign-off looks for. Inputs depend on nothing but code, id and seed.
"""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from conformance.harness.catalogue import Spec

#: The packages whose code decides what a case sends and what it accepts.
DECISIVE = tuple(f"conformance.{name}." for name in ("suites", "inputs", "reference", "checks", "programs"))
#: These only make the calls and compare the results. Their constants count, and what they use, but not their code.
MACHINERY = ("conformance.checks.elements", "conformance.checks.kernel", "conformance.programs.kernels")
#: Rows are in the id; the rest changes no input and no bound, or differs between Python versions.
IGNORED_FIELDS = {"decorator_list", "annotation", "returns", "type_params", "type_comment", "kind", "ctx"}


def is_wording(node: object) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and " " in str(node.value))


def tokens(node: object) -> Iterator[str]:
    """A definition's syntax without layout, comments, docstrings and messages."""
    if isinstance(node, list):
        for item in node:
            yield from tokens(item)
    elif is_wording(node):
        return
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in IGNORED_FIELDS:
                yield from tokens(value)
        yield ")"
    else:
        yield repr(node)


@cache
def symbols(module: str) -> dict[str, ast.stmt | tuple[str, str]]:
    """Each top-level name of a module: its definition, or the module and name that it was imported from."""
    found: dict[str, ast.stmt | tuple[str, str]] = {}
    for node in ast.parse(Path(str(sys.modules[module].__file__)).read_bytes()).body:
        if isinstance(node, ast.ImportFrom):
            found |= {alias.asname or alias.name: (node.module or "", alias.name) for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found |= {n.id: node for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return found


@cache
def definition(module: str, name: str) -> tuple[str, list[tuple[str, str]]]:
    """The digest of one top-level name, and the names that it uses."""
    node = symbols(module).get(name) if module.startswith(DECISIVE) else None
    if node is None or isinstance(node, tuple):
        return "", [node] if node else []
    uses = []
    for part in [node.args, *node.body] if isinstance(node, ast.FunctionDef) else [node]:
        for child in ast.walk(part):
            if isinstance(child, ast.Name):
                uses.append((module, child.id))
            elif isinstance(child, ast.Attribute) and isinstance(child.value, ast.Name):
                origin = symbols(module).get(child.value.id)
                uses += [(".".join(origin), child.attr)] if isinstance(origin, tuple) else []
    if module in MACHINERY and isinstance(node, ast.FunctionDef | ast.ClassDef):
        return "", uses
    return hashlib.sha256(" ".join(tokens(node)).encode()).hexdigest(), uses


@cache
def code_digest(module: str, name: str) -> str:
    reached, queue = {(module, name)}, [(module, name)]
    while queue:
        new = set(definition(*queue.pop())[1]) - reached
        reached |= new
        queue += new
    return "".join(sorted(definition(*place)[0] for place in reached))


def fingerprint(spec: Spec, seed: int) -> str:
    hidden = {name: value for name, value in spec.params.items() if name[0] == "_"}
    text = f"{spec.id} {hidden} {spec.rule} {seed} {code_digest(spec.test.__module__, spec.test.__name__)}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]
