"""The groups of `benchmarks.interfaces`. Each has `generate_cases(scratch_directory)`, of (name, input, timings)."""

from collections.abc import Iterator

Cases = Iterator[tuple[str, str, list[float]]]
