"""A function's syntax tree, in a form that depends on neither comments, layout nor the Python version."""

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

_IGNORED_FIELDS = ("annotation", "ctx", "is_lazy", "kind", "returns", "type_comment", "type_params")
_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def find_definitions(code: CodeType) -> list[ast.AST]:
    """The nodes that `code` was compiled from: one, or several lambdas that share a line.

    The list is empty if the source is unavailable, or if the function has been edited since it was imported.
    """
    linecache.checkcache(code.co_filename)
    nodes, compiled = _parse_source("".join(linecache.getlines(code.co_filename)))
    matches = (each for each in compiled if each.co_qualname == code.co_qualname)
    lines = {each.co_firstlineno for each in matches if serialize_bytecode(each) == serialize_bytecode(code)}
    line = code.co_firstlineno if code.co_firstlineno in lines else min(lines, default=0)
    return [
        node
        for node in nodes
        if getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == line
    ]


@functools.lru_cache
def _parse_source(source: str) -> tuple[list[Any], list[CodeType]]:
    """The function nodes and the code objects of a module."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has shown them.
            tree, code = ast.parse(source), compile(source, "", "exec", dont_inherit=True)
    except SyntaxError:
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, _FUNCTION_NODES)], list(walk_code(code))


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def find_global_names(code: CodeType) -> list[str]:
    instructions = (instruction for each in walk_code(code) for instruction in dis.get_instructions(each))
    return sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def serialize_bytecode(value: Any) -> str:
    """A code object without its file name and line numbers. The result depends on the Python version."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [serialize_bytecode(each) for each in value.co_consts]))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def serialize_syntax(node: Any) -> str:
    """Like `ast.dump`, without docstrings, annotations, and the empty fields that each Python version adds."""
    if isinstance(node, list):
        return f"[{','.join(serialize_syntax(each) for each in node if not _is_docstring(each))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    if isinstance(node, ast.JoinedStr):  # Some versions insert empty strings between the values.
        fields["values"] = [each for each in node.values if getattr(each, "value", None) != ""]
    present = (f"{name}={serialize_syntax(value)}" for name, value in sorted(fields.items()) if value not in (None, []))
    return f"{type(node).__name__}({','.join(present)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def find_access_paths(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Each name under `node` with the attributes and string keys that follow it: `a.b["c"]` gives `("a", "b", "c")`."""
    if path := _get_access_path(node):
        yield path
    else:
        annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
        for child in ast.iter_child_nodes(node):
            yield from find_access_paths(child) if child not in annotations else ()


def _get_access_path(node: ast.AST) -> tuple[str, ...]:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=owner, attr=key) | ast.Subscript(value=owner, slice=ast.Constant(value=str(key))) if (
            path := _get_access_path(owner)
        ):
            return *path, key
    return ()


def find_mentioned_names(definition: ast.AST) -> Iterator[str]:
    """The names by which a function may read a member of another object than `self` or `super()`."""
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name(id="self") | ast.Call(func=ast.Name(id="super"))):
                pass
            case ast.Attribute(attr=name) | ast.arg(arg=name) | ast.Constant(value=str(name)):
                yield name


def find_self_references(code: CodeType) -> tuple[set[str], set[str]]:
    """The attributes that a method reads from its instance, and those that it reads from `super()`.

    A method that calls its instance or passes it on counts as reading `__call__`. Without source, any name counts.
    """
    if not (definitions := find_definitions(code)):
        names = {name for each in walk_code(code) for name in each.co_names}
        return names | {"__call__"}, names
    instance_name = code.co_varnames[0] if code.co_argcount else None
    own_names, inherited_names = set(), set()
    for parent in (node for definition in definitions for node in ast.walk(definition)):
        attribute = parent.attr if isinstance(parent, ast.Attribute) else "__call__"
        for child in ast.iter_child_nodes(parent):
            match child:
                case ast.Name(id=name) if name == instance_name:
                    own_names.add(attribute)
                case ast.Call(func=ast.Name(id="super")):
                    inherited_names.add(attribute)
    return own_names, inherited_names
