"""The agent's own source, loaded so that its imports and its `open` reach the modelled kernel."""

import builtins
import functools
from types import ModuleType, SimpleNamespace

from tests.safeguards import PACKAGE, source
from tests.sim import programs, syscalls


@functools.cache
def load(without=None):
    """The function `serve`. Two parts are replaced: `fork`, and the module that calls NVML."""
    modules = {"nvml": SimpleNamespace(read_gpus=programs.read_gpus)}

    def module(name):
        if name not in modules:
            modules[name] = ModuleType(name)
            modules[name].__builtins__ = {**vars(builtins), "__import__": imported, "open": syscalls.open_file}
            file = f"agent/{name}.py"
            exec(compile(source(file, without), str(PACKAGE / file), "exec"), vars(modules[name]))
        return modules[name]

    def imported(name, globals=None, locals=None, fromlist=(), level=0):
        if not level:
            return syscalls.MODULES.get(name) or builtins.__import__(name, fromlist=fromlist)
        found = module(name or "__init__")
        for part in fromlist:
            if not name and not hasattr(found, part):
                setattr(found, part, module(part))
        return found

    module("procs").fork = syscalls.fork
    return module("server").serve
