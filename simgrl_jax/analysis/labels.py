"""The names, order and descriptions of a report's tables and columns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from simgrl_jax.analysis.run_loader import LoadedRun, collect_measures
from simgrl_jax.analysis.variants import Protocol, Variant
from simgrl_jax.config.algorithms import ALGORITHMS, INTERPRETATIONS
from simgrl_jax.envs.rendering.chroma_key import BENCHMARK_FRAME_SIZE

# These settings change the algorithm, so a label shows them even if all columns share them.
_COMPONENT_SETTINGS = (
    "trunk",
    "strong_augmentation",
    "svea_augmentation",
    "actor_loss",
    "overlay_alpha_spread",
    "extension",
)


def format_algorithm_name(algorithm_name: str) -> str:
    """The name that papers use. The text after a + names replaced components, and is kept."""
    base, separator, components = algorithm_name.partition("+")
    return (ALGORITHMS[base].display_name if base in ALGORITHMS else base.upper()) + separator + components


def get_sort_key(name: str, order: Iterable[str]) -> tuple[int, str]:
    """Sorts by the position in `order`. Other names follow alphabetically."""
    names = list(order)
    return names.index(name) if name in names else len(names), name


def sort_algorithms(algorithms: Iterable[str]) -> list[str]:
    """The distinct algorithms, in column order."""
    return sorted(set(algorithms), key=lambda algorithm: get_sort_key(algorithm, ALGORITHMS))


def format_protocol_name(protocol: Protocol, all_protocols: Iterable[Protocol]) -> str:
    """Such as "full-500k". It is unique among `all_protocols`."""
    words = ["imported" if protocol.is_imported else protocol.preset, re.sub("000$", "k", str(protocol.steps))]
    if len({other.frame_size for other in all_protocols if other[:3] == protocol[:3]}) > 1:
        words.append(f"{protocol.frame_size}px")
    if protocol.action_repeat:
        words.append(f"repeat{protocol.action_repeat}")
    return "-".join(words)


def format_variant_labels(variants: Sequence[Variant]) -> dict[Variant, str]:
    """Labels each variant with its algorithm and with what distinguishes it from the others, in column order."""
    shared_overrides = _find_shared_overrides(variants)
    overlays = {variant.overlay for variant in variants if variant.overlay}
    labels = {}
    for variant in variants:
        qualifiers = ["interpretation"] if variant.algorithm in INTERPRETATIONS else []
        qualifiers += [f"{name}={value}" for name, value in variant.overrides if (name, value) not in shared_overrides]
        # The prefix distinguishes an option from a setting of the same name.
        qualifiers += [f"options.{name}={value}" for name, value in variant.options]
        if variant.overlay and len(overlays) > 1:
            source, digest = variant.overlay
            version = "v1" if digest == "procedural" else digest.partition("-")[0][:8]
            qualifiers.append(f"{source} {version}" if sum(name == source for name, _ in overlays) > 1 else source)
        qualifiers += variant.code_versions
        name = format_algorithm_name(variant.algorithm)
        labels[variant] = f"{name} ({', '.join(qualifiers)})" if qualifiers else name
    return dict(sorted(labels.items(), key=lambda item: (get_sort_key(item[0].algorithm, ALGORITHMS), item[1])))


def describe_comparison(protocol: Protocol, runs_by_variant: dict[Variant, list[LoadedRun]]) -> str:
    """The conditions that must be quoted with a table's scores."""
    all_runs = [run for runs in runs_by_variant.values() for run in runs]
    conditions = f"{protocol.steps:,} agent steps; {protocol.frame_size} px; {_describe_action_repeats(all_runs)}"
    if protocol.is_imported:
        return f"Imported weights; {conditions}."
    overrides = "".join(f", {name}={value}" for name, value in sorted(_find_shared_overrides(runs_by_variant)))
    overlays = ", ".join(sorted({variant.overlay[0] for variant in runs_by_variant if variant.overlay})) or "none"
    replication = "A replication" if all(run.record.get("replication") for run in all_runs) else "Not a replication"
    description = (
        f"Preset {protocol.preset}{overrides}; {conditions}; overlay images: {overlays}. {replication} of the paper."
    )
    if any(measure.has_low_resolution_key for measure in collect_measures(all_runs)):
        description += (
            f" Video scores stored without composite_size applied the chroma key below {BENCHMARK_FRAME_SIZE} px, "
            "which erases thin objects, so they are not comparable with others; experiments.evaluate recomputes them."
        )
    return description


def _describe_action_repeats(runs: Iterable[LoadedRun]) -> str:
    """Such as "action repeat 4 (2 in finger_spin)"."""
    tasks_by_value = defaultdict(set)
    for run in runs:
        tasks_by_value[run.record["action_repeat"]].add(run.record["task"])
    most_common, *others = sorted(tasks_by_value, key=lambda value: (-len(tasks_by_value[value]), value))
    exceptions = ", ".join(f"{value} in {' and '.join(sorted(tasks_by_value[value]))}" for value in others)
    return f"action repeat {most_common} ({exceptions})" if others else f"action repeat {most_common}"


def _find_shared_overrides(variants: Iterable[Variant]) -> set[tuple[str, Any]]:
    """The overrides that the caption states once, instead of every label."""
    shared = set.intersection(*(set(variant.overrides) for variant in variants))
    return {(name, value) for name, value in shared if name not in _COMPONENT_SETTINGS}
