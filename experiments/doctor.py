"""python -m experiments.doctor"""

import dataclasses
import textwrap
from pathlib import Path
from typing import Any

from simgrl_jax import commands
from simgrl_jax.config.tasks import resolve_task


@dataclasses.dataclass(frozen=True)
class Flags:
    """Lists this machine's versions, devices, renderer and data, and renders each mode. Exits 1 if it cannot train."""

    task: str = "finger_spin"
    """The task to render."""
    out: Path = Path("runs")
    """The directory for the rendered image, doctor.png."""
    json: bool = False
    """Print only the diagnosis on standard output, as JSON."""


def run_doctor(flags: Flags) -> dict[str, Any]:
    task = resolve_task(flags.task).name
    from simgrl_jax.training.diagnosis import diagnose_machine  # slow to import, which would delay `--help`

    diagnosis = diagnose_machine(task, flags.out / "doctor.png")
    devices = diagnosis["devices"]
    lines = [
        ("versions", ", ".join(f"{name} {version}" for name, version in diagnosis["versions"].items())),
        ("devices", devices and f"{devices}, {diagnosis['free_bytes'] / 1e9:.1f} GB free; {diagnosis['cores']} cores"),
        ("renderer", diagnosis["renderer"]),
        ("data", diagnosis["data_dir"]),
        ("cache", diagnosis["cache_dir"]),
        *(
            (name, f"present: {value}{' clips' if isinstance(value, int) else ''}")
            for name, value in diagnosis["present"].items()
        ),
        *((name, f"missing (optional). {message}") for name, message in diagnosis["missing"].items()),
        ("image", diagnosis["picture"]),
        *((name, f"PROBLEM. {message}") for name, message in diagnosis["problems"].items()),
    ]
    for name, text in lines:
        if text:
            print(f"{name:<12}{textwrap.indent(text, 12 * ' ').lstrip()}")
    return diagnosis


if __name__ == "__main__":
    raise SystemExit(bool(commands.run_command(Flags, run_doctor, "experiments.doctor")["problems"]))
