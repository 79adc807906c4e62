"""The report command on a real run, and its LaTeX output with pdfLaTeX."""

import json
import shutil
import subprocess

import pytest
import runs
from reports import HtmlPage, make_runs_with_special_names, select_returns

from simgrl_jax import report


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_with_special_characters_compiles(tmp_path):
    make_runs_with_special_names(tmp_path)
    report(tmp_path, tmp_path / "out")
    command = ["pdflatex", "-interaction=nonstopmode", "results"]
    result = subprocess.run(command, cwd=tmp_path / "out", capture_output=True)
    assert result.returncode == 0, result.stdout


def test_command_writes_a_self_contained_page_without_jax_or_opengl(finished_run_directory, tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['jax', 'mujoco', 'dm_control', 'OpenGL'])); "
        "runpy.run_module('experiments.report', run_name='__main__')"
    )
    process = runs.start_process(f"-c {script}", finished_run_directory, "--out", "new/report", "--json", cwd=tmp_path)
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    result = json.loads(stdout)
    assert select_returns(result, "mode", "mean") == [
        (row["mode"], row["mean"]) for row in runs.read_log(finished_run_directory, "evaluations")
    ]
    assert all((tmp_path / file).stat().st_size for file in result["files"]) and "24 px; action repeat 25" in stderr
    page = HtmlPage(tmp_path / "new" / "report" / "index.html")
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert {link[:8] for link in links} == {"#section", "data:ima"}
