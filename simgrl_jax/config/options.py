"""An extension's options, as `name=value` words and as part of a run's name."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from simgrl_jax.errors import Refusal

_MAX_LABEL_LENGTH = 80  # A directory's name is limited to 255 bytes.


def parse_options(value: Mapping[str, Any] | Iterable[str] | str) -> dict[str, Any]:
    """Reads a mapping or `name=value` words. `user_code.options` converts the values to their types."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        words = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if invalid := [word for word in words if not isinstance(word, str) or "=" not in word]:
            raise Refusal(f"An option must be name=value without spaces, such as weight=0.5, not {invalid[0]!r}.")
        pairs = [(name, text) for name, _, text in (word.partition("=") for word in words)]
    options: dict[str, Any] = {}
    for key, option_value in pairs:
        if (name := str(key).strip().replace("-", "_")) in options:
            raise Refusal(f"The option {name} is given twice.")
        options[name] = option_value
    return dict(sorted(options.items()))


def format_options(options: Mapping[str, Any]) -> list[str]:
    """The `name=value` words of `--options`."""
    return [f"{name}={_format_value(value)}" for name, value in sorted(options.items())]


def format_option_label(options: Mapping[str, Any]) -> str:
    """Such as "depth=2+weight=0.5". It is a valid file name, and differs between any two sets of options."""
    words = format_options(options)
    label = "+".join(re.sub(r"[^\w.,=-]", "_", word, flags=re.ASCII) for word in words)
    # Some file systems ignore case.
    if label == "+".join(words).lower() and len(label) <= _MAX_LABEL_LENGTH:
        return label
    digest = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()
    return f"{label[:_MAX_LABEL_LENGTH]}_{digest[:8]}"


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_format_value, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)
