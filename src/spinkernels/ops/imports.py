"""Registering with an optional library, whether it is imported before this package or after."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

Callback = Callable[[Any], object]


class _Watcher:
    """A finder that leaves the finding to the others, and adds a step to the module's loading."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callback] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if load := getattr(spec and spec.loader, "exec_module", None):

            def load_and_tell(module: Any) -> None:
                load(module)
                # A loader may serve several modules.
                if callback := self.callbacks.pop(module.__name__, None):
                    callback(module)

            spec.loader.exec_module = load_and_tell
            return spec  # type: ignore[no-any-return]
        return None


_watcher = _Watcher()


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback` with that module, once it has been imported. This does not import it."""
    if module := sys.modules.get(name):
        callback(module)
        return
    _watcher.callbacks[name] = callback
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
