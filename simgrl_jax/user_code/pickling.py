"""Extends cloudpickle so that the copy of a module behaves as the original does."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import io
import marshal
import operator
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from simgrl_jax import processes
from simgrl_jax.config.tasks import get_import_name


@dataclasses.dataclass
class _ModuleGlobals:
    """Unpickles as the `__dict__` of `module`'s copy, so that the copy and its functions share their globals."""

    module: ModuleType

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self.module,)


class ModulePickler(cloudpickle.Pickler):
    """Pickles each of `modules` as an empty module, and lists it in `reached_modules`.

    `unpicklable` maps an object's id to the (module name, attribute path) from which the child imports it.
    """

    def __init__(
        self, file: io.BytesIO, modules: Mapping[str, ModuleType], unpicklable: Mapping[int, tuple[str, str]]
    ) -> None:
        super().__init__(file)
        self._modules, self._unpicklable = modules, unpicklable
        self.reached_modules: list[ModuleType] = []
        self.globals_ref.update({id(vars(module)): _ModuleGlobals(module) for module in modules.values()})

    def add_module(self, module: ModuleType | None) -> None:
        if module and module not in self.reached_modules:
            self.add_module(self._modules.get(module.__name__.rpartition(".")[0]))
            self.reached_modules.append(module)

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._unpicklable:
            return _import_member, self._unpicklable[id(value)]
        if isinstance(value, ModuleType) and value in self._modules.values():
            self.add_module(value)
            members = vars(value)
            path = list(members["__path__"]) if "__path__" in members else None
            return _make_module, (value.__name__, get_import_name(value), members.get("__file__"), path)
        if isinstance(value, CodeType):
            for name in value.co_names:  # for an import statement inside a function
                self.add_module(self._modules.get(name))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file name, which locates the source.
        if _is_registered_pytree(value) and (module := self._modules.get(value.__module__)):
            return _import_member, (get_import_name(module), value.__qualname__)
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ in self._modules:
            return _make_cached_function, (value.__wrapped__, value.cache_parameters())
        if value is dataclasses.MISSING:  # Fields are compared with it by identity.
            return getattr, (dataclasses, "MISSING")
        if _is_closed_file(value):
            return _make_closed_file, ()
        if _is_jitted_function(value):  # Its own state omits `__wrapped__` and `__name__`.
            constructor, arguments, state, *_ = value.__reduce_ex__(self.proto)
            return constructor, arguments, (state, vars(value)), None, None, _set_jitted_function_state
        reduction = super().reducer_override(value)
        is_copied_class = reduction is not NotImplemented and reduction[0].__name__ == "_make_skeleton_class"
        if is_copied_class and "__slots__" in vars(value) and not issubclass(value, tuple):
            # Slots take effect only in the class body, and cloudpickle assigns them afterwards.
            _, _, _, class_body, *_ = reduction[1]
            class_body["__slots__"] = value.__slots__
        return reduction


class ModuleUnpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, import_names: Mapping[str, str]) -> None:
        """`import_names` maps each copied module's `__name__` to the name that imports the original."""
        super().__init__(io.BytesIO(payload))
        self._import_names = import_names

    def find_class(self, module_name: str, name: str) -> Any:
        """Some objects, such as a `typing.NewType`, can only be pickled by name."""
        if module_name in self._import_names:
            return _import_member(self._import_names[module_name], name)
        return super().find_class(module_name, name)


class _DataPickler(cloudpickle.Pickler):
    """Tests whether an object can be pickled, without following what `ModulePickler` handles itself."""

    def persistent_id(self, value: Any) -> str | None:
        is_code = isinstance(value, FunctionType | ModuleType | type | functools._lru_cache_wrapper)
        return "skipped" if is_code or _is_closed_file(value) else None


def find_unpicklable_members(modules: Iterable[ModuleType]) -> Iterator[tuple[int, tuple[str, str]]]:
    """The id and the (module name, attribute path) of each global or class attribute such as a lock or an open file."""
    for module in modules:
        members = dict(vars(module))
        for name, value in vars(module).items():
            if isinstance(value, type) and value.__module__ == module.__name__:
                members |= {f"{name}.{key}": member for key, member in vars(value).items() if key != "_abc_impl"}
        for path, value in members.items():
            if not path.endswith("__") and (module_name := get_import_name(module)):
                try:
                    with Path(os.devnull).open("wb") as sink:
                        _DataPickler(sink).dump(value)
                except Exception:
                    yield id(value), (module_name, path)


@contextlib.contextmanager
def pickle_by_value(modules: Iterable[ModuleType]) -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in set(modules):
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _make_module(name: str, import_name: str | None, file: str | None, path: list[str] | None) -> ModuleType:
    module = ModuleType(name)
    if file:
        module.__file__ = file
    if path is not None:
        module.__path__ = path
    if import_name:
        spec = importlib.util.spec_from_file_location(import_name, file, submodule_search_locations=path)
        module.__spec__ = spec = spec or importlib.machinery.ModuleSpec(import_name, None, is_package=True)
        module.__package__, module.__loader__ = spec.parent, spec.loader
    return module


def _make_cached_function(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_registered_pytree(value: Any) -> bool:
    """Whether `value` is a class in JAX's pytree registry, which a copy of the class would not be."""
    jax = sys.modules.get("jax")
    return bool(jax and isinstance(value, type) and not issubclass(value, tuple) and jax.tree_util.is_tree_node(value))


def _is_jitted_function(value: Any) -> bool:
    return type(value).__name__ == "PjitFunction"  # JAX does not export the class.


def _set_jitted_function_state(function: Any, state: tuple[Any, dict[str, Any]]) -> None:
    function.__setstate__(state[0])
    vars(function).update(state[1])


def _is_closed_file(value: Any) -> bool:
    """`with open(...) as file` at module level leaves one in the globals."""
    return isinstance(value, io.IOBase) and value.closed


def _make_closed_file() -> io.BytesIO:
    with io.BytesIO() as file:
        return file


def import_original(name: str) -> ModuleType:
    with contextlib.chdir(Path.cwd()), processes.forbid_children():
        return importlib.import_module(name)


def _import_member(module_name: str, path: str) -> Any:
    return operator.attrgetter(path)(import_original(module_name))
