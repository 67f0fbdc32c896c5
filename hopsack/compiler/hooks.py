"""Lets a layer above the compiler take over the calls of programs on a class of arrays that it knows.

The compiler cannot import that layer. `import hopsack` loads this module, so it imports nothing heavy.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Hook: TypeAlias = Callable[..., Any]
"""Takes the program and the call's args, kwargs, out and stream, and returns the call's result."""

_hooks: dict[tuple[str, str], Hook] = {}


def register(module: str, class_name: str, hook: Hook) -> None:
    """The class is given by name, so that its library is loaded only by a caller who has such an array."""
    _hooks[module, class_name] = hook


def hook_for(arguments: Sequence[Any]) -> Hook | None:
    for (module, class_name), hook in _hooks.items():
        array_class = getattr(sys.modules.get(module), class_name, ())
        if any(isinstance(x, array_class) for x in arguments):
            return hook
    return None
