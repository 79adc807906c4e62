"""Optional keyword arguments of user-defined methods."""

import inspect
from collections.abc import Callable
from typing import Any


def select_keywords(function: Callable[..., Any], **keywords: Any) -> dict[str, Any]:
    """The `keywords` that `function` declares as parameters."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}
