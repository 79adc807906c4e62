"""A sweep's runs: their directories, their resource estimates, and their status according to their files."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Literal

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.config.identity import get_default_run_path
from simgrl_jax.config.modes import INTENSITIES
from simgrl_jax.config.options import format_options
from simgrl_jax.config.resolution import apply_defaults, resolve_settings
from simgrl_jax.config.settings import FIELDS, Settings
from simgrl_jax.config.user_config import Config, get_overrides
from simgrl_jax.data.photographs import locate_photographs
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row, read_rows
from simgrl_jax.runs.code_identity import identify_user_code
from simgrl_jax.runs.completion import read_final_evaluation
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.resume import validate_resume_changes
from simgrl_jax.sweeps.config import SweepRequest
from simgrl_jax.training.overlay_bank import describe_overlay_source
from simgrl_jax.training.resource_estimates import ResourceEstimate, estimate_resources
from simgrl_jax.user_code.options import resolve_options

Status = Literal["waiting", "submitted", "running", "finished", "interrupted", "failed"]


@dataclasses.dataclass
class SweepRun:
    """One run of a sweep. The scheduler updates it in place.

    Attributes:
        name: Its directory, relative to the sweep's output directory.
        config: The argument of `train`, with `preset` and `run_dir` set.
        uses_overlay: Whether its algorithm reads overlay images.
        log_path: The output of its process, over all attempts.
        step: The step of the last row in `metrics.jsonl`.
        evaluations: Once it has finished, the last step's rows of `evaluations.jsonl`.
        error: The error message, if it failed.
        job_id: The id of its Slurm job.
    """

    name: str
    config: Config
    settings: Settings
    resources: ResourceEstimate
    uses_overlay: bool
    log_path: Path
    status: Status = "waiting"
    step: int = 0
    evaluations: list[Row] = dataclasses.field(default_factory=list)
    error: str | None = None
    job_id: str | None = None

    @property
    def run_dir(self) -> Path:
        return self.config.run_dir

    def read_progress(self) -> None:
        directory = RunDirectory(self.run_dir)
        # The run's own process reports a corrupt log, which must not stop the other runs.
        with contextlib.suppress(Refusal, OSError):
            self.step = max((row["step"] for row in read_rows(directory.metrics)), default=0)
            if self.status == "finished":
                self.evaluations = [row for row in read_rows(directory.evaluations) if row["step"] == self.step]

    def set_status(self, status: Status, error: str | None = None) -> None:
        """Also reads the run's progress."""
        self.status, self.error = status, error
        self.read_progress()


def plan_runs(request: SweepRequest, default_preset: str) -> list[SweepRun]:
    """Writes nothing. A run whose directory holds an incompatible run has the status "failed"."""
    runs: dict[str, SweepRun] = {}
    for group_name, config in request.runs:
        run = _make_run(group_name, _resolve_run_options(config), request.output_directory, default_preset)
        # Some file systems ignore case.
        other = runs.setdefault(run.name.lower(), run)
        if differing := [name for name in FIELDS if getattr(other.settings, name) != getattr(run.settings, name)]:
            raise Refusal(
                f"Two groups would train in {run.run_dir}, and differ in {', '.join(differing)}. "
                "Give each group a name, or different tasks."
            )
    for run in runs.values():
        try:
            saved = RunDirectory(run.run_dir).read_record()
            if saved:
                _apply_saved_defaults(run, saved)
            run.set_status("finished" if saved and _has_finished(run, saved) else "waiting")
        except (Refusal, OSError) as error:
            run.set_status("failed", str(error))
    return list(runs.values())


def find_missing_data(runs: list[SweepRun]) -> list[str]:
    """An error message for each data set that `runs` need and this machine lacks. A cluster's nodes may have it."""
    overlays = {run.settings.overlay for run in runs if run.uses_overlay} - {"procedural"}
    modes = {mode for run in runs for mode in run.settings.eval_modes}
    # The videos of the highest intensity include those of all lower ones.
    modes -= set(sorted(modes & INTENSITIES.keys(), key=INTENSITIES.__getitem__)[:-1])
    messages = []
    for locate, names in ((locate_photographs, overlays), (resolve_mode, modes)):
        for name in sorted(names):
            try:
                locate(name)
            except Refusal as error:
                messages.append(str(error))
    return messages


def _resolve_run_options(config: Config) -> Config:
    """`resolve_options`. A run receives its options as flags, so this rejects a value that a flag cannot represent."""
    config = resolve_options(config)
    if not config.options:
        return config
    words = format_options(config.options)
    parsed = resolve_options(dataclasses.replace(config, options=words)).options
    for (name, value), word in zip(config.options.items(), words, strict=True):
        if parsed[name] != value or "\0" in word:
            raise Refusal(
                f"The option {name} = {value!r} cannot be passed to a run as --options {word!r}. A string must not "
                "contain NUL, and an item of a list must not be empty, be a list or contain a comma."
            )
    return config


def _make_run(group_name: str, config: Config, output_directory: Path, default_preset: str) -> SweepRun:
    settings = apply_defaults(config, default_preset)
    algorithm = make_algorithm(settings)
    overlay_source = describe_overlay_source(settings, algorithm)
    name = Path(group_name, get_default_run_path(settings, overlay_source.name).relative_to("runs")).as_posix()
    config = dataclasses.replace(config, preset=settings.preset, run_dir=output_directory / name)
    if not RunDirectory(config.run_dir).config.exists():  # A stored run is validated with its saved defaults.
        resolve_settings(config, default_preset)
    resources, log_path = estimate_resources(settings, algorithm), output_directory / "logs" / f"{name}.log"
    return SweepRun(name, config, settings, resources, overlay_source.size is not None, log_path)


def _apply_saved_defaults(run: SweepRun, saved: Row) -> None:
    settings = resolve_settings(run.config, run.settings.preset, saved=saved)
    if settings != run.settings:
        run.settings, run.resources = settings, estimate_resources(settings, make_algorithm(settings))


def _has_finished(run: SweepRun, saved: Row) -> bool:
    """False where uncertain, because a finished run that is started again exits without changing its files."""
    directory = RunDirectory(run.run_dir)
    try:
        record = dataclasses.asdict(run.settings) | identify_user_code(run.settings)
    except Refusal:
        return False  # The environment may be importable only where the run executes, as on a cluster's nodes.
    if "overlay" in validate_resume_changes(saved, record | {"data_hashes": {}}, directory.path):
        return False  # Only the hash of the images shows whether a moved directory has the same content.
    return read_final_evaluation(directory, saved, run.settings, get_overrides(run.config)) is not None
