"""python -m benchmarks.wallclock"""

import contextlib
import dataclasses
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from benchmarks import runners, wallclock_report
from benchmarks.runners import RunnerConfig
from benchmarks.timing import get_processor_name
from simgrl_jax import commands
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.errors import Refusal, parse_choice
from simgrl_jax.file_io import Row

Implementation = Literal["jax", "torch", "torch_tuned"]
BASELINE_ALGORITHMS = ("simgrl", "sgqn")
PROJECTED_STEPS = 500_000

_IMPLEMENTATIONS_HINT = tyro.conf.arg(help_behavior_hint="(default: all three if PyTorch is installed, else jax)")
_PRECISIONS_HINT = tyro.conf.arg(help_behavior_hint="(default: bfloat16 on an accelerator, else float32)")


@dataclasses.dataclass(frozen=True)
class Flags:
    """Times SimGRL against SGQN, in JAX and in PyTorch, at the paper's sizes and one update per transition."""

    algorithms: tuple[str, ...] = BASELINE_ALGORITHMS
    """Any algorithms of experiments.run, or all. The PyTorch baselines implement only simgrl and sgqn."""
    implementations: Annotated[tuple[Implementation, ...], _IMPLEMENTATIONS_HINT] = ()
    """torch follows the authors' code, and torch_tuned is optimized."""
    precisions: Annotated[tuple[Literal["float32", "bfloat16"], ...], _PRECISIONS_HINT] = ()
    """The precisions of jax and torch_tuned. torch always uses float32."""
    kernels: tuple[Literal["auto", "xla"], ...] = ("auto",)
    """The convolution kernels of jax, as in experiments.run. Each value is timed separately."""
    renderer: Literal["hardware", "software"] = "hardware"
    """The OpenGL backend that jax and torch_tuned try first. torch, with one environment, always prefers hardware."""
    task: str = "finger_spin"
    """The task whose environments are stepped."""
    batch_size: int = 128
    """Transitions in an update."""
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The device type."""
    repeats: int = 3
    """Measurements of each configuration, which are interleaved; at least 3."""
    seconds: float = 2.0
    """The minimum duration of one measurement."""
    start_together: bool = False
    """Compile all configurations concurrently. That is faster on many cores, but inflates their compilation times."""
    plot: Path = Path("runs/wallclock.png")
    """The output path of the plot."""
    json: bool = False
    """Print only the rows on standard output, as JSON."""


def _get_platform_and_core_count(device: str) -> tuple[str, int]:
    from simgrl_jax.distributed.devices import find_devices
    from simgrl_jax.distributed.resources import count_cores

    return find_devices(device)[0].platform, count_cores()


def _start_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _list_runner_configs(flags: Flags, platform: str, core_count: int) -> list[RunnerConfig]:
    has_torch = importlib.util.find_spec("torch") is not None and platform != "tpu"
    implementations = flags.implementations or ("jax", "torch", "torch_tuned")[: 3 if has_torch else 1]
    if not has_torch:
        if set(implementations) != {"jax"}:
            raise Refusal("The baselines need a CPU or a GPU, and PyTorch: pip install '.[torch]' in the checkout.")
        print("Timing JAX alone. The baselines need PyTorch: pip install '.[torch]' in the checkout.")
    precisions = flags.precisions or ("float32" if platform == "cpu" else "bfloat16",)
    names = [parse_choice("algorithm", name, (*ALGORITHMS, "all")) for name in flags.algorithms]
    configs = [
        RunnerConfig(
            algorithm,
            implementation,
            precision,
            platform,
            flags.batch_size,
            flags.task,
            core_count,
            kernels,
            flags.renderer,
        )
        for algorithm in (ALGORITHMS if "all" in names else names)
        for implementation in implementations
        for precision in (("float32",) if implementation == "torch" else precisions)
        for kernels in (flags.kernels if implementation == "jax" else ("auto",))
        if implementation == "jax" or algorithm in BASELINE_ALGORITHMS
    ]
    if not configs:
        raise Refusal(f"Nothing to time: the baselines implement only {' and '.join(BASELINE_ALGORITHMS)}.")
    return list(dict.fromkeys(configs))


def _make_row(config: RunnerConfig, warm_up: dict[str, Any], samples: list[dict[str, float]], peak_bytes: int) -> Row:
    samples_by_name = {name: [sample[name] for sample in samples] for name in samples[0]}
    medians = {name: statistics.median(values) for name, values in samples_by_name.items()}
    steady_state_seconds = warm_up.pop("warm_up_updates") * medians["update_seconds"]
    return (
        dataclasses.asdict(config)
        | {"platform": config.device, "processor": get_processor_name(), "peak_bytes": peak_bytes}
        | {"trunk_passes": runners.TRUNK_PASSES.get(config.algorithm)}
        | {"compile_seconds": max(0, warm_up.pop("warm_up_seconds") - steady_state_seconds)}
        | warm_up
        | medians
        | {"projected_run_seconds": PROJECTED_STEPS * medians["step_seconds"], "samples": samples_by_name}
    )


def run_benchmark(flags: Flags) -> list[Row]:
    if flags.repeats < 3:
        raise Refusal(f"repeats must be at least 3 to show a spread, not {flags.repeats}.")
    with _start_process() as process:
        configs = _list_runner_configs(flags, *process.submit(_get_platform_and_core_count, flags.device).result())
    for config in configs:
        config.make_settings()  # rejects an invalid task or batch size before any runner starts

    with contextlib.ExitStack() as stack:
        # Empty caches, so that compilation is timed and never a cache hit.
        cache_root = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(JAX_COMPILATION_CACHE_DIR=f"{cache_root}/jax", TORCHINDUCTOR_CACHE_DIR=f"{cache_root}/torch")
        processes = {config: stack.enter_context(_start_process()) for config in configs}

        def submit_call(config: RunnerConfig, method: str, *arguments: Any) -> Any:
            return processes[config].submit(runners.call_runner_method, config, method, *arguments)

        futures = {}
        for config in configs:
            print(f"Starting {config.algorithm} in {config.implementation}, {config.precision}.", flush=True)
            futures[config] = submit_call(config, "warm_up")
            if not flags.start_together:
                futures[config].result()
        warm_ups = {config: future.result() for config, future in futures.items()}

        samples: dict[RunnerConfig, list[dict[str, float]]] = {config: [] for config in configs}
        for repeat in range(flags.repeats):
            print(f"Measurement {repeat + 1} of {flags.repeats}.", flush=True)
            for config in configs:
                samples[config].append(submit_call(config, "measure_times", flags.seconds).result())
        rows = [
            _make_row(config, warm_ups[config], samples[config], submit_call(config, "close").result())
            for config in configs
        ]

    print(wallclock_report.format_report(rows))
    wallclock_report.write_plot(rows, flags.plot)
    print(f"Wrote the plot to {flags.plot}")
    return rows


if __name__ == "__main__":
    commands.run_command(Flags, run_benchmark, "benchmarks.wallclock")
