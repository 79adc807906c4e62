"""Workers and sweep processes see the user's script as their parent does."""

import json
import textwrap

import pytest
import runs

pytest.importorskip("gymnasium")

ENVIRONMENT = """
import argparse, functools, os, pathlib, sys, threading
import gymnasium
import numpy as np

with open(pathlib.Path(__file__).with_suffix(".imports"), "a") as file:
    file.write("x")

class Constant(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}
    action_space = observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode="rgb_array"):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return action, get_reward(), False, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

def make_env():
    return gymnasium.wrappers.TimeLimit(Constant(), 10)
"""
PRINT_RETURN = """
def print_return(task):
    from simgrl_jax.config import tasks
    from simgrl_jax.envs import modes, pool
    from simgrl_jax.envs.rendering import renderer
    with pool.EnvPool(renderer.Renderer("off", ""), 1) as workers:
        workers.load(pool.Scene(tasks.resolve_task(task), modes.resolve_mode("train"), 8, 10, "fast"), [0])
        workers.reset()
        workers.send(np.zeros((1, 1)))
        print(workers.receive().reward[0])
"""
ARGUMENTS = """
parser = argparse.ArgumentParser()
parser.add_argument("--reward-scale", type=float, default=1)
"""


@pytest.fixture
def project(tmp_path):
    """A directory whose name PYTHONPATH cannot hold."""
    directory = tmp_path / "2027-01-08T10:00"
    (directory / "assets").mkdir(parents=True)
    (directory / "assets" / "scale.txt").write_text("4")
    return directory


def write_module(path, *sections):
    path.write_text("\n".join(map(textwrap.dedent, sections)))


def run_script(project, *arguments):
    process = runs.start_process("script.py", *arguments, cwd=project)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


@pytest.mark.parametrize(
    "definitions, statements",
    [
        pytest.param(
            "args = parser.parse_args(); get_reward = lambda: args.reward_scale", "print_return(make_env)", id="argv"
        ),
        pytest.param(
            "get_reward = lambda: parser.parse_args().reward_scale", "print_return(make_env)", id="argv in worker"
        ),
        pytest.param(
            "scale = 1; get_reward = functools.cache(lambda: scale)",
            "scale = 4; print_return(make_env)",
            id="assignment under the guard",
        ),
        pytest.param(
            "os.chdir('assets'); get_reward = lambda: float(pathlib.Path('scale.txt').read_text())",
            "print_return('factory/script:make_env')",
            id="chdir",
        ),
        *(
            pytest.param(
                "get_reward = lambda: 4",
                f"gymnasium.register('Constant-v0', {entry_point}); print_return('gymnasium/{name}')",
                id=f"{name} registered as {entry_point}",
            )
            for entry_point, name in [
                ("Constant", "Constant-v0"),
                ("'__main__:Constant'", "script:Constant-v0"),
                ("'script:Constant'", "Constant"),
            ]
        ),
    ],
)
def test_worker_sees_script_state_without_executing_it(project, definitions, statements):
    guard = f"if __name__ == '__main__': {statements}"
    write_module(project / "script.py", ENVIRONMENT, PRINT_RETURN, ARGUMENTS, definitions, guard)
    assert float(run_script(project, "--reward-scale", 4)) == 40
    assert (project / "script.imports").read_text() == "x"


@pytest.mark.parametrize("module", ["constant", "package.constant", "namespace.constant"])
def test_worker_sees_modules_that_the_script_imported_and_modified(project, module):
    for name in ("package", "namespace"):
        (project / "library" / name).mkdir(parents=True)
    (project / "library" / "package" / "__init__.py").touch()
    path = project / "library" / f"{module.replace('.', '/')}.py"
    get_reward = f"def get_reward():\n    import {module}\n    {module}.factor = 2\n    return factor * scale"
    write_module(path, ENVIRONMENT, "os.chdir('assets'); factor = scale = 1", get_reward)
    statements = f"""
        import sys
        import numpy as np
        sys.path.insert(0, "library")
        import {module}
        {module}.scale = 2
        print_return({module}.make_env)
    """
    write_module(project / "script.py", PRINT_RETURN, statements)
    assert float(run_script(project)) == 40
    assert path.with_suffix(".imports").read_text() == "x"


def test_module_that_only_the_worker_imports_reads_parent_argv(project):
    write_module(
        project / "constant.py", ENVIRONMENT, ARGUMENTS, "get_reward = lambda: parser.parse_args().reward_scale"
    )
    write_module(project / "script.py", PRINT_RETURN, "import numpy as np; print_return('factory/constant:make_env')")
    assert float(run_script(project, "--reward-scale", 4)) == 40


@pytest.mark.parametrize(
    "definitions",
    [
        pytest.param("lock = threading.Lock(); get_reward = lambda: lock.acquire() and (lock.release() or scale)"),
        pytest.param(
            """
            import codecs
            codecs.register_error("custom", codecs.ignore_errors)
            get_reward = lambda: scale
            Constant.reset = lambda self, **options: (codecs.lookup_error("custom"), {})
            """,
        ),
        pytest.param("import typing; Scale = typing.NewType('Scale', float); get_reward = lambda: Scale(scale)"),
    ],
    ids=["unpicklable global", "library initialization", "pickled by name"],
)
def test_worker_imports_what_cannot_be_copied_and_keeps_parent_values(project, definitions):
    guard = "scale = 1\nif __name__ == '__main__': scale = 4; print_return(make_env)"
    write_module(project / "script.py", ENVIRONMENT, PRINT_RETURN, definitions, guard)
    assert float(run_script(project)) == 40


@pytest.mark.parametrize(
    "hidden_value", ["threading.Lock()", "type('Broken', (), {'__reduce__': lambda self: (int, ('x',))})()"]
)
def test_worker_imports_script_with_a_warning_when_pickling_or_unpickling_fails(project, hidden_value):
    definitions = f"get_reward = lambda hidden={hidden_value}: parser.parse_args().reward_scale"
    guard = "if __name__ == '__main__': print_return(make_env)"
    write_module(project / "script.py", ENVIRONMENT, PRINT_RETURN, ARGUMENTS, definitions, guard)
    process = runs.start_process("script.py", "--reward-scale", 4, cwd=project)
    output, errors = process.communicate(timeout=300)
    assert "cannot be copied to a child process" in errors
    assert float(output) == 40


def test_copied_code_keeps_file_names_slots_field_defaults_and_jax_types(project):
    definitions = """
        import dataclasses, flax.struct, jax

        @dataclasses.dataclass(slots=True)
        class Slotted:
            value: float

        @jax.jit
        def add_leaves(tree):
            return sum(jax.tree.leaves(tree))

        class Scale(flax.struct.PyTreeNode):
            value: float

        def get_reward():
            assert get_reward.__code__.co_filename == __file__
            assert dataclasses.fields(Slotted)[0].default is dataclasses.MISSING
            assert not hasattr(Slotted(1), "__dict__") and add_leaves.__wrapped__.__name__ == "add_leaves"
            return add_leaves(Scale(scale))

        scale = 1
        if __name__ == "__main__":
            scale = 4
            print_return(make_env)
    """
    write_module(project / "script.py", ENVIRONMENT, PRINT_RETURN, definitions)
    assert float(run_script(project)) == 40


def test_command_applies_module_level_statements_once_in_each_process(project):
    definitions = """
        argparse.ArgumentParser().parse_args()
        os.chdir("assets")
        gymnasium.patched_scale = float(pathlib.Path("scale.txt").read_text())
        get_reward = lambda: getattr(gymnasium, "patched_scale", 1)
    """
    write_module(project / "constant.py", ENVIRONMENT, definitions)
    flags = "--task", "factory/constant:make_env", "--preset", "debug", "--steps", 4, "--warmup-steps", 4
    status, output, errors = runs.run_command("experiments.run", *flags, "--device", "cpu", "--json", cwd=project)
    assert status == 0, errors
    assert json.loads(output)["evaluations"][0]["mean"] == 40
    assert list(project.glob("runs/*/policy.npz")) and not (project / "assets" / "runs").exists()


def test_module_level_chdir_applies_to_workers_and_not_to_the_script(project):
    definitions = "os.chdir('assets'); get_reward = lambda: float(pathlib.Path('scale.txt').read_text())"
    write_module(project / "constant.py", ENVIRONMENT, definitions)
    statements = """
        import os
        import numpy as np
        from simgrl_jax.config import settings
        from simgrl_jax.runs import code_identity

        code_identity.identify_user_code(settings.Settings(task="factory/constant:make_env"))
        print_return("factory/constant:make_env")
        print(os.getcwd())
    """
    write_module(project / "script.py", PRINT_RETURN, statements)
    assert run_script(project).splitlines() == ["40.0", str(project)]


def test_extension_in_the_running_script_does_not_execute_it_again(project):
    statements = """
        from simgrl_jax.user_code import loading

        def extend(algorithm, settings):
            return algorithm

        print(loading.load_extension("script:extend") is extend)
        loading.fingerprint_extension("script:extend")
    """
    write_module(project / "script.py", statements)
    assert run_script(project) == "True\n"


@pytest.mark.parametrize("cluster", [None, "local"], ids=["local", "submitit"])
def test_sweep_runs_see_environment_and_extension_of_the_script(project, cluster):
    if cluster:
        pytest.importorskip("submitit")
    statements = f"""
        import json
        import simgrl_jax
        from simgrl_jax.sweeps import config, display, plan, slurm

        os.chdir("assets")
        args = parser.parse_args()
        get_reward = lambda: args.reward_scale

        def extend(algorithm, settings):
            pathlib.Path("extension.json").write_text(json.dumps(args.reward_scale))
            return algorithm

        gymnasium.register("Constant-v0", Constant, max_episode_steps=10)
        sweep = simgrl_jax.SweepConfig(
            tasks=["gymnasium/Constant-v0"], extension="__main__:extend", preset="debug", device="cpu", workers=1,
            steps=4, warmup_steps=4, out="out",
        )
        if {cluster!r}:
            request = config.read_request(sweep)
            results = plan.plan_runs(request, "debug")
            slurm.query_job_states = dict
            slurm.submit_jobs(results, request, display.SweepProgress(results), cluster={cluster!r})
            os.waitpid(int(results[0].job_id), 0)
            slurm.wait_for_jobs(results, request, display.SweepProgress(results), [])
        else:
            results = simgrl_jax.sweep(sweep)
        print(json.dumps([results[0].error, [row["mean"] for row in results[0].evaluations]]))
    """
    write_module(project / "script.py", ENVIRONMENT, ARGUMENTS, statements)
    assert json.loads(run_script(project, "--reward-scale", 4).splitlines()[-1]) == [None, [40]]
    assert json.loads((project / "assets" / "extension.json").read_text()) == 4
    assert (project / "script.imports").read_text() == "x"
