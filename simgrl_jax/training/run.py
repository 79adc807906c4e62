"""A complete run: validation, training from the start or the newest checkpoint, and a summary."""

import contextlib
import dataclasses
import json
import shlex
import time
from pathlib import Path

import jax

from simgrl_jax.config.modes import get_task_modes
from simgrl_jax.config.settings import FIELDS, Settings
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.config.user_config import Config
from simgrl_jax.distributed.devices import configure_jax
from simgrl_jax.distributed.hosts import join_hosts
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.file_io import Row, read_rows
from simgrl_jax.runs.completion import read_final_evaluation
from simgrl_jax.runs.formatting import describe_protocol, describe_score, format_duration
from simgrl_jax.training.display import TrainingDisplay
from simgrl_jax.training.evaluator import TidFunction
from simgrl_jax.training.run_spec import RunSpec, resolve_run_spec
from simgrl_jax.training.run_warnings import collect_code_warnings
from simgrl_jax.training.startup import open_training_loop
from simgrl_jax.user_code.script import is_command

_PER_HOST_SETTINGS = ("overlay", "workers", "worker_timeout", "join_timeout")


@dataclasses.dataclass(frozen=True)
class Result:
    run_dir: Path
    step: int
    evaluations: list[Row]  # the last step's rows of `evaluations.jsonl`


def run_training(config: Config, measure_tid: TidFunction) -> Result:
    """See `simgrl_jax.train`. `measure_tid` implements the `eval_tid` setting."""
    start_time = time.monotonic()
    configure_jax()
    timeout = config.join_timeout or Settings.join_timeout
    hosts = join_hosts(config.hosts, config.host_index, config.coordinator, timeout)
    spec = hosts.run_on_all_hosts(lambda: resolve_run_spec(config, hosts))
    result = hosts.run_on_all_hosts(lambda: _read_finished_result(spec))
    hosts.require_same(
        {name: spec.record[name] for name in (*FIELDS, "data_hashes", "versions") if name not in _PER_HOST_SETTINGS}
        | {name: spec.record.get(name) for name in ("extension_hash", "environment_hash")}
        | {"Whether the run has finished": bool(result)},
        "Use the same command and run directory on all hosts, or pass --hosts 1 for independent runs.",
    )
    with TrainingDisplay(spec.settings.steps, silent=not hosts.is_primary) as display:
        for warning in collect_code_warnings(spec):
            display.print_warning(warning)
        if result:
            display.print_message(f"{result.run_dir} has already finished its {result.step:,} steps.")
        else:
            result = _train_to_budget(spec, display, measure_tid, start_time)
        display.print_message(describe_protocol(spec.record))
        for row in result.evaluations:
            display.print_message(f"  {describe_score(row)}")
        if spec.directory.recordings.exists():
            display.print_message(f"Recordings are in {spec.directory.recordings}")
        display.print_message(f"Next: {_format_evaluation_hint(spec.record, result.run_dir)}")
    return result


def _read_finished_result(spec: RunSpec) -> Result | None:
    directory = spec.directory
    for path in (directory.metrics, directory.evaluations):
        read_rows(path)  # rejects a corrupt log before anything is written
    if spec.saved and (final := read_final_evaluation(directory, spec.saved, spec.settings, spec.record["overrides"])):
        return Result(directory.path, *final)
    # A policy is written only after a checkpoint, so those were deleted, and a restart would erase the results.
    if directory.policy.exists() and not directory.list_checkpoint_steps():
        raise Refusal(
            f"{directory.path} holds a trained policy but no checkpoint to resume from. Restore its checkpoints, "
            "or choose another run directory. experiments.evaluate can still score it."
        )
    return None


def _train_to_budget(spec: RunSpec, display: TrainingDisplay, measure_tid: TidFunction, start_time: float) -> Result:
    with jax.default_device(spec.mesh.local_devices[0]), contextlib.ExitStack() as stack:
        loop = open_training_loop(spec, stack, display, measure_tid, start_time)
        counters = loop.trainer.counters
        try:
            loop.run()
        except (Stop, OSError, jax.errors.JaxRuntimeError) as error:
            raise Stop(f"Stopped at step {counters.step:,}: {error}") from error
    display.print_message(f"Finished {counters.step:,} steps in {format_duration(time.monotonic() - loop.start_time)}.")
    rows = json.loads(spec.hosts.all_gather(json.dumps(loop.logger.evaluations if loop.logger else None))[0])
    return Result(spec.directory.path, counters.step, [row for row in rows if row["step"] == counters.step])


def _format_evaluation_hint(record: Row, run_dir: Path) -> str:
    task = resolve_task(record["task"])
    needs_extension = "policy_fingerprint" in record
    # A command would lack the script's arguments and registered ids.
    if (task.is_user_defined or needs_extension) and not is_command():
        return f"call simgrl_jax.evaluate({str(run_dir)!r}, trust_code=True) in this script"
    modes = " --modes color_hard" if "color_hard" in get_task_modes(task) else ""
    trust = " --trust-code" if task.module_name or needs_extension else ""
    return f"python -m experiments.evaluate {shlex.quote(str(run_dir))}{modes}{trust} --record"
