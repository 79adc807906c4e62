"""The `--help` text of every command."""

import re

import pytest
import runs

from simgrl_jax.config.settings import GROUPS

COMMANDS = [
    f"{package}.{path.stem}"
    for package in ("experiments", "benchmarks")
    for path in sorted((runs.ROOT / package).glob("*.py"))
    if '__name__ == "__main__"' in path.read_text()
]


def read_help(command):
    """The text on one line, without the panels' borders, so that no match depends on line wrapping."""
    status, output, errors = runs.run_command(command, "--help")
    assert status == 0, errors
    return " ".join(re.sub("[\u2500-\u257f]", " ", output).split())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_resolved_defaults(command):
    text = read_help(command)
    assert f"python -m {command}" in text and "(default: " in text
    assert not re.findall(r"\(default: (?:None|''|\(\))?\)", text)


def test_run_help_lists_each_setting_under_its_group():
    _, *sections = re.split(r"\b(\w+) options ", read_help("experiments.run"))
    text_by_title = dict(zip(sections[::2], sections[1::2], strict=True))
    for group in GROUPS:
        text = text_by_title[group.__name__.removesuffix("Settings").lower()]
        assert set(group.__dataclass_fields__) <= {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", text)}
    assert re.search(r"--frame-size [^(]*\(default: 24 in debug; \d+ in small; 84 in full, paper\)", "".join(sections))
