"""From settings to an `Algorithm`: the built-in one that they name, as their extension modifies it."""

import pkgutil

from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.agents.validation import check_components
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.settings import Settings
from simgrl_jax.errors import Refusal
from simgrl_jax.user_code.loading import fingerprint_extension, load_extension
from simgrl_jax.user_code.options import convert_options


def make_algorithm(settings: Settings) -> Algorithm:
    """This imports `settings.extension`."""
    algorithm, extension = make_built_in_algorithm(settings), settings.extension
    if not extension:
        return algorithm
    extended = load_extension(extension)(algorithm, settings, **convert_options(extension, settings.options))
    if not isinstance(extended, Algorithm):
        raise Refusal(f"extension {extension} must be a function that returns an Algorithm.")
    check_components(algorithm, extended, extension, fingerprint_extension(extension))
    return extended


def make_built_in_algorithm(settings: Settings) -> Algorithm:
    if settings.algorithm not in ALGORITHMS:  # A stored run may be from a later release.
        raise Refusal(f"This release has no algorithm {settings.algorithm!r}. Upgrade simgrl_jax.")
    return pkgutil.resolve_name(settings.spec.builder)(settings)
