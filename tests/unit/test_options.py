"""Conversion of an extension's options to the types in its signature, and their part of a run's name."""

from typing import Literal

import pytest

from simgrl_jax.config.options import format_option_label, format_options
from simgrl_jax.config.resolution import collect_overrides, resolve_settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.errors import Refusal
from simgrl_jax.user_code.options import resolve_options


def extend(
    algorithm: "UndefinedName",  # noqa: F821
    settings,
    *,
    weight: "float" = 1.0,
    depth: int = 2,
    is_enabled: bool = True,
    label: str = "",
    kind: Literal["sum", "mean"] = "sum",
    sizes: tuple[int, ...] = (),
    limit: float | None = 1.0,
    rate=0.5,
    table: dict | None = None,
):
    return algorithm


def extend_with_required_option(algorithm, settings, *, share: float):
    return algorithm


def resolve(options, function="extend"):
    return resolve_options(Config(task="finger_spin", extension=f"{__name__}:{function}", options=options)).options


@pytest.mark.parametrize(
    "name, spellings, expected",
    [
        ("weight", ["2", " 2.0", "2e0", 2, 2.0], 2.0),
        ("depth", ["1000", "1k", "1_000", 1000, 1000.0], 1000),
        ("is_enabled", ["false", "False", False], False),
        ("label", ["1.50"], "1.50"),
        ("label", ["a=b"], "a=b"),
        ("kind", ["mean"], "mean"),
        ("sizes", ["16,32", "16, 32", [16, 32], (16, 32)], [16, 32]),
        ("sizes", ["16", 16], [16]),
        ("sizes", ["", []], []),
        ("limit", ["none", "None", None], None),
        ("limit", ["0.5", 0.5], 0.5),
        ("rate", ["1", 1], 1.0),
    ],
)
def test_every_spelling_gives_one_typed_value(name, spellings, expected):
    for value in spellings:
        options = resolve({name: value})
        assert options == {name: expected} and type(options[name]) is type(expected)
        assert resolve(format_options(options)) == options


@pytest.mark.parametrize(
    "options, message",
    [
        (["wieght=1"], "Did you mean weight"),
        (["weight=1", "weight=2"], "twice"),
        (["weight", "=", "1"], "name=value"),
        (["weight=nan"], "must be float"),
        ({"weight": True}, "must be float"),
        ({"weight": [1, 2]}, "must be float"),
        (["depth=1.5"], "must be int"),
        (["is_enabled=no"], "must be bool"),
        (["kind=max"], "Literal"),
        (["sizes=16,a"], r"tuple\[int"),
        (["table=1"], "Annotate the option table"),
    ],
)
def test_invalid_option_names_the_cause(options, message):
    with pytest.raises(Refusal, match=message):
        resolve(options)


def test_option_without_default_is_required():
    with pytest.raises(Refusal, match="--options share="):
        resolve(None, "extend_with_required_option")


def test_options_without_extension_are_rejected():
    config = Config(task="finger_spin", options={"weight": 1}, eval_modes=())
    with pytest.raises(Refusal, match=r"options has no effect .* --extension"):
        collect_overrides(config, resolve_settings(config, "debug"), None)


def test_labels_are_distinct_file_names():
    values = ["a/b", "a b", "a_b", "A_b", "../a", "é", "è", "x" * 300, "x" * 301, "1+other=2", 1e-5, 1e20, 0.1, 0.10001]
    labels = [format_option_label({"label": value}) for value in values]
    labels.append(format_option_label({"label": "1", "other": "2"}))
    assert len({label.lower() for label in labels}) == len(labels)
    assert all("/" not in label and len(label) < 100 for label in labels)
