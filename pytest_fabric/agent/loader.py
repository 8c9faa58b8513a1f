"""Runs first on a node, and makes the sources that arrived over stdin importable."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Dict, Optional

Sources = Dict[str, str]


class BundleImporter:
    """Imports from `sources`. Each of `functions` is compiled at its first call."""

    def __init__(self, sources: Sources, functions: Dict[str, Sources]) -> None:
        self.sources = sources
        self.functions = functions

    def find_spec(self, name: str, path: object, target: object = None) -> Optional[ModuleSpec]:
        if name not in self.sources:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, source in self.functions.get(module.__name__, {}).items():
            setattr(module, name, _create_lazy_function(module, name, source))
        _execute_source(module, self.sources[module.__name__])


def _execute_source(module: ModuleType, source: str) -> None:
    exec(compile(source, module.__name__, "exec"), vars(module))


def _create_lazy_function(module: ModuleType, name: str, source: str) -> Callable[..., Any]:
    def compile_and_call(*arguments: Any, **keywords: Any) -> Any:
        if getattr(module, name) is compile_and_call:
            _execute_source(module, source)
        return getattr(module, name)(*arguments, **keywords)

    return compile_and_call


def start(sources: Sources, functions: Dict[str, Sources], payload: bytes) -> None:
    sys.meta_path.insert(0, BundleImporter(sources, functions))
    from pytest_fabric.agent import protocol

    protocol.AGENT_STATE["payload"] = payload
    if protocol.SUBPROCESS_ARGUMENT in sys.argv:
        from pytest_fabric.agent.subprocess_worker import serve_calls as serve
    else:
        from pytest_fabric.agent.server import serve
    serve()
