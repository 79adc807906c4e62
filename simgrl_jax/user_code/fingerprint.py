"""A description of the user's code and of the values that it reaches, which is the same in every process. No JAX.

The traversal follows globals, closures, default arguments and class members. It stops at installed libraries.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from simgrl_jax.user_code import syntax
from simgrl_jax.user_code.libraries import is_library_file

_MAX_NAMED_MEMBERS = 100  # A larger dictionary is one entry.
_MAX_DEPTH = 50  # of nested values, well within the recursion limit
_MISSING = object()
# Prefixes of environment variables that describe the machine or the job, and so differ between resumes.
_HOST_VARIABLES = (
    *("CUDA_", "EGL_", "JAX_", "MUJOCO_", "OMP_", "PYOPENGL_", "SDL_", "SLURM_", "XDG_", "XLA_"),
    *("DISPLAY", "HOME", "HOSTNAME", "PATH", "PYTHON", "TMPDIR"),
)


def compute_digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode(errors="backslashreplace") if isinstance(data, str) else data).hexdigest()


class Fingerprint:
    """Collects a description for each function, class and value, under a name that omits its module.

    Attributes:
        mentioned_names: What `syntax.find_mentioned_names` finds in the functions reached.
        entry_points: The strings that those functions pass to `make` or `register`, as Gymnasium names them.
    """

    def __init__(self, module_name: str, module: ModuleType | None, run_options: Collection[str]) -> None:
        """
        Args:
            module_name: The module that the run names. Its package is the user's code even where it is installed.
            module: That module, which is `__main__` if it is the running script.
            run_options: Names that configure the run, such as `steps`. A script often keeps them in one object with
                its environment's parameters, so such a member counts only if the code mentions it.
        """
        self._package, self._run_options = module_name.partition(".")[0], run_options
        file = getattr(module, "__file__", None)
        self._root_directory = str(Path(file).absolute().parent) if file else None
        self._entries: dict[str, dict[str, None]] = defaultdict(dict)
        self._descriptions: dict[int, tuple[Any, str]] = {}  # by id; the reference prevents its reuse
        self._depth = 0
        self._pending: deque[Callable[[], None]] = deque()  # A call graph may be deeper than the recursion limit.
        self._deferred: list[tuple[str, str, Any]] = []  # key, entry name, value
        self.mentioned_names: set[str] = set()
        self.entry_points: list[str] = []

    def add(self, name: str, value: Any) -> None:
        """Adds `value` and all that it reaches."""
        self._add_entry(name, value)
        while True:
            while self._pending:
                self._pending.popleft()()
            if not (ready := [each for each in self._deferred if each[0] in self.mentioned_names]):
                return
            self._deferred = [each for each in self._deferred if each[0] not in self.mentioned_names]
            for _, entry_name, member in ready:
                self._add_entry(entry_name, member)

    def get_entries(self) -> dict[str, str]:
        """Numbers appear verbatim. Any other value is a digest, because a string may be a secret."""
        texts = {name: " ".join(descriptions) for name, descriptions in sorted(self._entries.items())}
        return {
            name: text[1:] if _is_number(text) else f"hash {compute_digest(text)[:16]}" for name, text in texts.items()
        }

    def is_user_code(self, value: Any) -> bool:
        """Whether a module, class or function is the user's."""
        if isinstance(value, FunctionType):
            module_name, file = value.__globals__.get("__name__", ""), value.__code__.co_filename
        else:
            module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            module = value if isinstance(value, ModuleType) else sys.modules.get(module_name)
            file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        if module_name.partition(".")[0] in ("__main__", self._package or "__main__"):
            return True
        return bool(file) and not is_library_file(file)

    def import_user_module(self, name: str) -> ModuleType | None:
        """The module if it is the user's. A library is not imported, because its import may need a worker's setup."""
        package = name.partition(".")[0]
        if name in sys.modules:
            return sys.modules[name] if self.is_user_code(sys.modules[name]) else None
        with contextlib.suppress(ImportError, ValueError):  # The import may be optional.
            spec = importlib.util.find_spec(package)
            location = spec and (
                spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), "")
            )
            if location and (package == self._package or not is_library_file(location)):
                return importlib.import_module(name)
        return None

    def _add_entry(self, name: str, value: Any) -> None:
        description = self._describe(value, name)
        self._entries[name][description] = None

    def _describe(self, value: Any, name: str | None = None) -> str:
        """With a `name`, each member of `value` becomes an entry of its own, so that an error can name it."""
        if id(value) in self._descriptions:
            return self._descriptions[id(value)][1]
        if self._depth > _MAX_DEPTH and not isinstance(value, str | int | float | None):
            self._pending.append(functools.partial(self._add_entry, "nested values", [value]))
            return "nested"
        self._descriptions[id(value)] = value, "cycle"
        entry_count = len(self._entries)
        self._depth += 1
        text = self._describe_by_type(value, name)
        self._depth -= 1
        text = text if len(text) <= 64 else compute_digest(text)
        # `text` omits the members that became entries, so a second reference must identify those entries.
        self._descriptions[id(value)] = value, f"{text} at {name}" if len(self._entries) > entry_count else text
        return text

    def _describe_by_type(self, value: Any, name: str | None) -> str:
        match value:
            case enum.Enum():
                return f"{self._describe(type(value))}.{value.name}={self._describe(value.value)}"
            case np.generic():
                return self._describe(value.tolist() if value.dtype.itemsize <= 8 else str(value))
            case None | bool() | int() | float():
                return f"={value!r}"
            case str() | PurePath():
                text = str(value)
                # A path that is built from `__file__` stays the same when the project moves.
                if self._root_directory and (text + os.sep).startswith(self._root_directory + os.sep):
                    text = "." + text.removeprefix(self._root_directory)
                return ascii(text)
            case ModuleType():
                return self._describe_module(value, name)
            case type():
                if self.is_user_code(value):
                    self._pending.append(functools.partial(self._add_class_members, value))
                return value.__name__
            case FunctionType():
                return self._describe_function(value)
            case MethodType():
                return self._describe([value.__func__, value.__self__])
            case property():
                return self._describe([value.fget, value.fset])
            case functools.cached_property():
                return self._describe(value.func)
            case functools.partial() | functools.partialmethod():
                return self._describe([value.func, value.args]) + self._describe(value.keywords, name)
            case tuple() if hasattr(value, "_asdict"):
                return self._describe(type(value)) + self._describe_members(value._asdict(), name, type(value))
            case list() | tuple():
                return f"[{','.join(map(self._describe, value))}]"
            case set() | frozenset():
                return f"{{{','.join(sorted(map(self._describe, value)))}}}"
            case Mapping() if value is not os.environ:
                return self._describe_members(value, name, type(value))
        return self._describe_instance(value, name)

    def _describe_instance(self, value: Any, name: str | None) -> str:
        cls, members = type(value), self._get_attributes(value)
        if members is not None:
            return self._describe(cls) + self._describe_members(members, name, cls)
        if callable(value) or isinstance(value, classmethod):
            if (wrapped := getattr(value, "__wrapped__", None)) is not None:  # such as `jax.jit` or `functools.cache`
                return self._describe(wrapped)
            if isinstance(callable_name := getattr(value, "__name__", None), str):
                return callable_name
        if hasattr(cls, "__array__"):
            with contextlib.suppress(TypeError, RuntimeError):  # For example, a PRNG key has only a repr.
                array = np.asarray(value)
                content = self._describe(array.tolist()) if array.dtype.hasobject else array.tobytes()
                return f"{array.dtype}{array.shape}{compute_digest(content)}"
        # A space or a date prints its value. A logger, a generator or a parser prints what differs between processes.
        text = "<" if isinstance(value, Mapping | Iterator | argparse.ArgumentParser) else repr(value)
        return cls.__name__ if text.startswith("<") or " at 0x" in text else text

    def _get_attributes(self, value: Any) -> dict[str, Any] | None:
        """An instance's attributes, or None if they are a library's internals."""
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
        elif isinstance(value, argparse.Namespace | SimpleNamespace) or self.is_user_code(type(value)):
            slots = [name for name, member in inspect.getmembers(type(value)) if inspect.ismemberdescriptor(member)]
            names = [*getattr(value, "__dict__", ()), *slots]
        else:
            return None
        return {name: getattr(value, name, None) for name in names if not name.startswith("__")}

    def _describe_members(self, members: Mapping[Any, Any], name: str | None, owner: type) -> str:
        descriptions = []
        for key, value in sorted(members.items(), key=lambda item: self._describe(item[0])):
            if key in self._run_options and key not in self._find_names_in_methods(owner):
                self._deferred.append((key, f"{name or owner.__name__}.{key}", value))
            elif name and isinstance(key, str) and len(members) <= _MAX_NAMED_MEMBERS:
                self._add_entry(f"{name}.{key}", value)
            else:
                descriptions.append(f"{self._describe(key)}:{self._describe(value)}")
        return f"{{{','.join(descriptions)}}}"

    def _find_names_in_methods(self, cls: type) -> set[str]:
        members = (member for base in cls.__mro__ if self.is_user_code(base) for member in vars(base).values())
        methods: Iterator[Any] = (member.fget if isinstance(member, property) else member for member in members)
        codes = (method.__code__ for method in methods if self._is_user_method(method))
        return {name for code in codes for each in syntax.walk_code(code) for name in each.co_names}

    def _is_user_method(self, member: Any) -> bool:
        """False for the methods that `dataclass` and the like generate, which depend on the Python version."""
        function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
        return (
            isinstance(function, FunctionType)
            and self.is_user_code(function)
            and not function.__code__.co_qualname.startswith("__create_fn__")
            and function.__code__.co_name != "__annotate__"
        )

    def _describe_module(self, module: ModuleType, name: str | None) -> str:
        if not self.is_user_code(module):
            return module.__name__.partition(".")[0].lstrip("_")
        # The module is passed around as a value, so any member that is mentioned may be read.
        members = sorted(vars(module).items())
        self._deferred += [(key, f"{name or 'module'}.{key}", value) for key, value in members if key[:2] != "__"]
        return "module"

    def _add_class_members(self, cls: type) -> None:
        name, names_in_methods = cls.__qualname__, self._find_names_in_methods(cls)
        self._add_entry(name, [cls.__bases__, getattr(cls, "__match_args__", ())])
        # The descriptors of slots and of a named tuple's fields hide the default values.
        members: dict[str, Any] = {
            key: each
            for key, each in vars(cls).items()
            if isinstance(each, property) or not inspect.isdatadescriptor(each)
        }
        members |= members.get("_field_defaults", {})
        for key, field in members.get("__dataclass_fields__", {}).items():
            members[key] = field.default if field.default_factory is dataclasses.MISSING else field.default_factory
        for key, member in sorted(members.items()):
            if member is dataclasses.MISSING:
                continue
            if not key.startswith("_") or self._is_user_method(member):
                self._add_entry(f"{name}.{key}", member)
            elif not key.endswith("__"):
                # Libraries add private members, which the user's methods do not mention.
                self._deferred.append((key, f"{name}.{key}", member))
                self.mentioned_names |= {key} & names_in_methods

    def _describe_function(self, function: FunctionType) -> str:
        closure = {}
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                closure[key] = cell.cell_contents
        if not self.is_user_code(function):
            if hasattr(function, "__wrapped__"):
                return self._describe(function.__wrapped__)
            # A library's closure, such as an optimizer, holds the arguments that the user gave.
            return function.__name__ + self._describe(
                list(closure.values()) if "<locals>" in function.__qualname__ else []
            )
        definitions = syntax.find_definitions(function.__code__)
        self._pending.append(functools.partial(self._add_references, function, definitions, closure))
        code = syntax.serialize_syntax(definitions) if definitions else syntax.serialize_bytecode(function.__code__)
        return compute_digest(code)

    def _add_references(self, function: FunctionType, definitions: list[ast.AST], closure: dict[str, Any]) -> None:
        """Adds the values that `function` reads. Without `definitions`, its bytecode gives the names."""
        prefix, code = function.__code__.co_qualname.replace(".<locals>", ""), function.__code__
        defaults = dict(
            zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        for key, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._add_entry(f"{prefix}.{key}", value)

        names = (name for name in syntax.find_global_names(code) if name in function.__globals__)
        scope = {name: function.__globals__[name] for name in names} | closure
        paths = [path for definition in definitions for path in syntax.find_access_paths(definition)]
        for definition in definitions:
            self.mentioned_names.update(syntax.find_mentioned_names(definition))
            for node in ast.walk(definition):
                scope |= self._import_names(node, function.__globals__.get("__package__"))
                self._add_indirect_references(node)
        if not definitions:
            paths = [(name,) for name in scope]
            self.mentioned_names.update(name for each in syntax.walk_code(code) for name in each.co_names)
        for name, *keys in dict.fromkeys(paths):
            if name in scope and not name.endswith("__"):
                self._add_path(f"{prefix}.{name}" if name in closure else name, scope[name], keys)

    def _add_path(self, name: str, value: Any, keys: list[str]) -> None:
        """Adds only the member that `keys` select, so that `args.reward_scale` does not depend on `args.steps`."""
        for key in keys:
            if isinstance(value, ModuleType):
                members = vars(value) if self.is_user_code(value) else {}
            elif isinstance(value, type | FunctionType):
                members = {}
            else:
                members = value if isinstance(value, dict) else self._get_attributes(value) or {}
            if key not in members or key.endswith("__"):
                break
            name, value = f"{name}.{key}", members[key]
        self._add_entry(name, value)

    def _import_names(self, node: ast.AST, package: str | None) -> dict[str, Any]:
        """The user's modules and their members that an import statement inside a function binds."""
        names: dict[str, Any] = {}
        if isinstance(node, ast.Import):
            for alias in node.names:
                if module := self.import_user_module(alias.name):
                    top_level = alias.name.partition(".")[0]
                    names[alias.asname or top_level] = module if alias.asname else sys.modules[top_level]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module_name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if (module := self.import_user_module(module_name)) else ():
                member = getattr(module, alias.name, _MISSING)
                submodule = f"{module_name}.{alias.name}"
                names[alias.asname or alias.name] = self.import_user_module(submodule) if member is _MISSING else member
        return names

    def _add_indirect_references(self, node: ast.AST) -> None:
        """Records the environment variables and the entry points that `node` names in a string."""
        match node:
            case (
                ast.Call(func=source, args=[ast.Constant(value=str(variable)), *_])
                | ast.Subscript(value=source, slice=ast.Constant(value=str(variable)), ctx=ast.Load())
            ) if ast.unparse(source).removeprefix("os.") in ("getenv", "environ", "environ.get"):
                if not variable.startswith(_HOST_VARIABLES):
                    self._add_entry(f"${variable}", os.environ.get(variable))
            case ast.Call(func=ast.Name(id="make" | "register") | ast.Attribute(attr="make" | "register")):
                arguments = (*node.args, *(keyword.value for keyword in node.keywords))
                constants = (each.value for each in arguments if isinstance(each, ast.Constant))
                self.entry_points += [constant for constant in constants if isinstance(constant, str)]


def _is_number(description: str) -> bool:
    return description.startswith("=") and " " not in description
