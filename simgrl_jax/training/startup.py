"""Acquires a run's resources in order: renderer, lock, workers, device memory, disk space, checkpoint and logs."""

import contextlib

from simgrl_jax.distributed.devices import run_test_collective
from simgrl_jax.distributed.hosts import call_with_timeout
from simgrl_jax.distributed.resources import count_cores
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import Renderer, find_renderer
from simgrl_jax.errors import Stop
from simgrl_jax.evaluation.rollout import EPISODE_BATCH_SIZE
from simgrl_jax.file_io import write_json
from simgrl_jax.runs.async_writer import AsyncWriter
from simgrl_jax.runs.checkpoints import Checkpoints
from simgrl_jax.runs.formatting import format_run_header
from simgrl_jax.runs.resume import validate_resume_changes
from simgrl_jax.runs.run_logger import RunLogger
from simgrl_jax.training.checkpointing import restore_checkpoint
from simgrl_jax.training.display import TrainingDisplay
from simgrl_jax.training.evaluator import Evaluator, TidFunction
from simgrl_jax.training.interrupts import Interrupts
from simgrl_jax.training.loop import TrainingLoop
from simgrl_jax.training.run_spec import RunSpec
from simgrl_jax.training.run_warnings import collect_warnings
from simgrl_jax.training.trainer import Trainer


def open_training_loop(
    spec: RunSpec, stack: contextlib.ExitStack, display: TrainingDisplay, measure_tid: TidFunction, start_time: float
) -> TrainingLoop:
    """A loop at the run's start or newest checkpoint. `stack` releases its resources."""
    settings, directory, hosts = spec.settings, spec.directory, spec.hosts
    renderer = _connect_devices(spec)
    renderer_record = {"backend": renderer.backend, "name": renderer.name, "device": renderer.device}
    record = spec.record | {"renderer_found": renderer_record}
    display.print_message(format_run_header(record, directory.path))
    for warning in collect_warnings(spec, renderer):
        display.print_warning(warning)
    stack.callback(spec.overlay_source.warn_about_invalid_images, display.print_warning)

    def open_pool(env_count: int) -> EnvPool:
        worker_count = min(settings.workers or count_cores(), env_count)
        return stack.enter_context(EnvPool(renderer, worker_count, settings.worker_timeout))

    # Before the replay buffer is allocated, so that a second process reports the lock and not a lack of memory.
    exists = directory.config.exists()
    hosts.run_on_primary_host(lambda: exists and stack.enter_context(directory.acquire_lock()))
    training_pool = open_pool(settings.num_envs // hosts.count)
    episode_count = min(EPISODE_BATCH_SIZE, max(settings.eval_episodes, settings.final_episodes))
    evaluation_pool = open_pool(episode_count) if spec.modes and hosts.is_primary else None
    trainer = Trainer(settings, spec.algorithm, spec.mesh, training_pool, spec.overlay_source, hosts)
    record["action_size"] = trainer.compiled.info.action_size
    if settings.eval_tid:
        hosts.run_on_all_hosts(training_pool.get_masks)  # raises now, not at the first evaluation, without masks

    def claim_directory() -> None:
        directory.check_disk_space(trainer.resources.disk_bytes)
        if not exists:
            stack.enter_context(directory.acquire_lock())
        # Another run may have started and finished since `spec` was resolved.
        if saved := directory.read_record():
            validate_resume_changes(saved, record, directory.path)

    hosts.run_on_primary_host(claim_directory)
    writer = stack.enter_context(contextlib.closing(AsyncWriter()))
    checkpoints = Checkpoints(directory, hosts, writer)
    start_time -= restore_checkpoint(trainer, checkpoints, display.print_warning)
    hosts.run_on_primary_host(checkpoints.prune)
    if checkpoints.newest_step:
        display.print_message(f"Resuming from step {checkpoints.newest_step:,}.")

    def open_logger() -> RunLogger | None:
        if not hosts.is_primary:
            return None
        try:
            write_json(directory.config, record)
            logger = RunLogger(directory, checkpoints.newest_step, settings.tensorboard)
        except OSError as error:
            raise Stop(f"Stopped at step {trainer.counters.step:,}: {error}") from error
        return stack.enter_context(contextlib.closing(logger))

    logger, interrupts = hosts.run_on_all_hosts(open_logger), stack.enter_context(Interrupts())
    evaluator = None
    if evaluation_pool and logger:
        evaluator = Evaluator(
            pool=evaluation_pool,
            modes=spec.modes,
            measure_tid=measure_tid,
            recording_directory=directory.recordings,
            logger=logger,
            display=display,
            interrupts=interrupts,
        )
    return TrainingLoop(
        trainer=trainer,
        hosts=hosts,
        record=record,
        directory=directory,
        checkpoints=checkpoints,
        writer=writer,
        logger=logger,
        evaluator=evaluator,
        display=display,
        interrupts=interrupts,
        start_time=start_time,
    )


def _connect_devices(spec: RunSpec) -> Renderer:
    """Checks that the devices can communicate, and returns a renderer for this host's devices."""
    if spec.mesh.size > 1:
        timeout = spec.settings.join_timeout
        message = (
            f"The devices did not complete a test collective in {timeout:g} s. "
            "Check their interconnect, or lower --devices."
        )
        call_with_timeout(timeout, lambda: run_test_collective(spec.mesh), message)
    ordinals = [device.local_hardware_id for device in spec.mesh.local_devices]
    return spec.hosts.run_on_all_hosts(lambda: find_renderer(spec.settings.renderer, ordinals))
