"""SIGHUP, which a closed terminal sends."""

import os
import pty
import signal

import runs

from simgrl_jax import load_policy
from simgrl_jax.training.interrupts import Interrupts

# Makes standard output the controlling terminal, as it is for a command that a shell starts. SIGHUP is reset
# because a test run under nohup would pass on its ignored disposition.
TERMINAL_SCRIPT = (
    "import fcntl, runpy, signal, termios; fcntl.ioctl(1, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    "runpy.run_module('experiments.run', run_name='__main__')"
)


def test_closing_the_terminal_saves_a_checkpoint(tmp_path):
    controller, terminal = pty.openpty()
    flags = runs.make_flags(tmp_path, "--steps", "1M", "--warmup-steps", "1M", "--save-every", "1M", "--log-every", 2)
    options = {"stdout": terminal, "stderr": terminal, "start_new_session": True}
    process = runs.start_process(f"-c {TERMINAL_SCRIPT}", *flags, "--replay-capacity", 10_000, **options)
    try:
        os.close(terminal)
        with os.fdopen(controller, "rb", buffering=0) as output:
            while not runs.read_log(tmp_path, "metrics"):
                output.read(65_536)
        os.killpg(process.pid, signal.SIGHUP)  # A shell forwards the signal to each job's process group.
        assert process.wait(timeout=120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    step = runs.read_log(tmp_path, "metrics")[-1]["step"]
    assert load_policy(tmp_path).record["step"] == step and (tmp_path / "checkpoints" / str(step)).is_dir()


def test_sighup_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Interrupts() as interrupts:
            signal.raise_signal(signal.SIGHUP)
        assert (interrupts.received, signal.getsignal(signal.SIGHUP)) == (0, signal.SIG_IGN)
    finally:
        signal.signal(signal.SIGHUP, previous)
