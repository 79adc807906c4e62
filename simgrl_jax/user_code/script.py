"""Copies the user's script, as it is in this process, to a worker or to a sweep's run process.

A child that imported the script would repeat its side effects, and would miss what it did under its `__main__` guard.
So cloudpickle serializes the user's modules by value, and the child installs the copies in `sys.modules`. Installed
libraries are imported as usual.
"""

import dataclasses
import importlib
import importlib.machinery
import importlib.util
import io
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from simgrl_jax.config.tasks import Task, get_import_name
from simgrl_jax.errors import Stop
from simgrl_jax.user_code import pickling
from simgrl_jax.user_code.libraries import is_library_file

_EXCLUDED_NAMES = ("__builtins__", "__loader__", "__path__", "__spec__", "__warningregistry__")
_INITIAL_DIRECTORY = Path.cwd()  # In a command, no user code has run yet.

_installed_copies: dict[str, ModuleType] = {}  # in a child, by name in `sys.modules`
_import_directories: dict[str, Path] = {}  # by module name, the working directory that its import changed to


class RestoreError(Stop):
    """The payload of a `ScriptState` cannot be unpickled."""


@dataclasses.dataclass(frozen=True)
class ScriptState:
    """What a child process needs in order to see the user's code as its parent does.

    Attributes:
        import_names: For each copied module's `__name__`, the name that imports the original.
        payload: The pickled modules, Gymnasium registry and global generator states. Empty if pickling failed.
        import_directories: For each module whose import called `os.chdir`, the resulting working directory.
    """

    argv: list[str]
    directory: Path
    import_names: dict[str, str] = dataclasses.field(default_factory=dict)
    payload: bytes = dataclasses.field(default=b"", repr=False)
    import_directories: dict[str, Path] = dataclasses.field(default_factory=dict)

    def restore(self) -> None:
        """Applies the state to this process, whose `__main__` it may replace."""
        _uninstall_copies()
        sys.argv = list(self.argv)
        os.chdir(self.directory)
        if not self.payload:
            return
        unpickler = pickling.ModuleUnpickler(self.payload, self.import_names)
        copies: dict[str, ModuleType] = {}
        try:
            specs, numpy_state, python_state = unpickler.load()
            while item := unpickler.load():
                names, module, members = item
                vars(module).update(members)
                copies |= dict.fromkeys(names, module)
        except Exception as error:
            raise RestoreError(_describe_error(error)) from error
        # Only now, because unpickling may import the original modules.
        _installed_copies.update(copies)
        sys.modules.update(copies)
        _import_directories.update(self.import_directories)
        if specs:
            importlib.import_module("gymnasium").registry.update(specs)
        if copies:  # Their modules may have seeded these at import.
            np.random.set_state(numpy_state)
            random.setstate(python_state)

    def import_originals(self) -> None:
        """Imports the copied modules for their effects on libraries, such as `pygame.init()`, then restores."""
        _uninstall_copies()
        for name in self.import_names.values():
            pickling.import_original(name)
        self.restore()


def call_with_script[Result](function: Callable[[ScriptState], Result], state: ScriptState) -> Result:
    """Returns `function(state)`. After a `RestoreError` it warns, and calls `function` again without the payload."""
    try:
        return function(state)
    except RestoreError as error:
        return function(_drop_payload(state, str(error)))


def import_module(name: str) -> ModuleType:
    """Like `importlib.import_module`, but returns the running script for its own name instead of executing it again.

    A module-level `os.chdir` takes effect on every call, and also for a copy of the module.
    """
    directory = Path.cwd()
    if module := _find_loaded_module(name):
        os.chdir(_import_directories.get(name, directory))
        return module
    _import_directories.pop(name, None)
    module = importlib.import_module(name)
    if Path.cwd() != directory:
        _import_directories[name] = Path.cwd()
    return module


def capture_script(task: Task, extension: str = "") -> ScriptState:
    """Serializes the user's code and data that `task` and the "module:function" `extension` refer to."""
    if is_command() and not _installed_copies:
        # No script can have changed the modules, so a child gets the same by importing them as this process did.
        return ScriptState(list(sys.argv), _INITIAL_DIRECTORY)
    state = ScriptState(list(sys.argv), Path.cwd(), import_directories=dict(_import_directories))
    references, specs = [extension], {}
    if task.is_user_defined:
        specs = dict(getattr(sys.modules.get("gymnasium"), "registry", {}))
        sources = [source for spec in specs.values() for source in (spec, *spec.additional_wrappers)]
        references += [task.task, *(source.entry_point for source in sources if isinstance(source.entry_point, str))]
    elif not extension:
        return state
    modules = _find_user_modules()
    with pickling.pickle_by_value(modules.values()):
        try:
            return _serialize(state, references, specs, modules, {})
        except Exception:  # An object's `__reduce__` may raise any type.
            unpicklable = dict(pickling.find_unpicklable_members(modules.values()))
        try:
            return _serialize(state, references, specs, modules, unpicklable)
        except Exception as error:
            return _drop_payload(state, _describe_error(error))


def is_command() -> bool:
    """Whether `__main__` is one of this package's commands, all of which call `commands.run_command`."""
    return getattr(vars(sys.modules["__main__"]).get("commands"), "__name__", None) == "simgrl_jax.commands"


def _drop_payload(state: ScriptState, cause: str) -> ScriptState:
    warnings.warn(
        f"The environment or extension cannot be copied to a child process ({cause}). The child imports its module "
        "instead, and so does not see what the script changed or registered after that import.",
        stacklevel=1,
    )
    return ScriptState(state.argv, state.directory)


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _serialize(
    state: ScriptState,
    references: Iterable[str],
    specs: Mapping[str, Any],
    modules: Mapping[str, ModuleType],
    unpicklable: Mapping[int, tuple[str, str]],
) -> ScriptState:
    """Writes what `ScriptState.restore` reads: a header, a record for each module that is reached, and None."""
    file = io.BytesIO()
    pickler = pickling.ModulePickler(file, modules, unpicklable)
    pickler.dump((specs, np.random.get_state(legacy=False), random.getstate()))
    main = sys.modules["__main__"]
    main_names = {"__main__"}
    main_members: dict[str, Any] = {}
    for module_name, _, member_name in (reference.partition(":") for reference in references if ":" in reference):
        module = _find_loaded_module(module_name)
        if module is main:
            main_names.add(module_name)
            main_members |= {name: value for name, value in vars(main).items() if name == member_name}
        if module in modules.values():
            pickler.add_module(module)
    for module in pickler.reached_modules:  # Each dump may extend the list.
        if module is main:
            # A script also holds results and open files. cloudpickle adds the globals that its functions read.
            pickler.dump((main_names, main, main_members))
        else:
            members = {name: value for name, value in vars(module).items() if name not in _EXCLUDED_NAMES}
            pickler.dump(([name for name in modules if modules[name] is module], module, members))
    pickler.dump(None)
    names = {module.__name__: name for module in pickler.reached_modules if (name := get_import_name(module))}
    return dataclasses.replace(state, import_names=names, payload=file.getvalue())


def _find_user_modules() -> dict[str, ModuleType]:
    """The script, and the loaded modules outside the installed libraries. A package with native code is a library."""
    modules = {}
    library_packages = {"gymnasium"}  # even in an editable install, because workers check types against it
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and module.__name__ == name:
            file, directories = vars(module).get("__file__"), vars(module).get("__path__", ())
            if file and not file.endswith(".py"):
                library_packages.add(name.partition(".")[0])
            elif (locations := [file] if file else list(directories)) and not any(map(is_library_file, locations)):
                modules[name] = module
    modules = {name: module for name, module in modules.items() if name.partition(".")[0] not in library_packages}
    return modules | {"__main__": sys.modules["__main__"]}


def _find_loaded_module(name: str) -> ModuleType | None:
    main = sys.modules["__main__"]
    return main if name == get_import_name(main) else sys.modules.get(name)


def _uninstall_copies() -> None:
    for name in _installed_copies:
        del sys.modules[name]
    sys.modules.setdefault("__main__", ModuleType("__main__"))
    _installed_copies.clear()
