"""`report`: writes the tables and plots of the runs in some directories."""

import collections
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simgrl_jax.analysis import tables
from simgrl_jax.analysis.document import Section, format_count
from simgrl_jax.analysis.formats.csv_format import format_csv
from simgrl_jax.analysis.formats.html_format import format_html
from simgrl_jax.analysis.formats.latex_format import format_latex
from simgrl_jax.analysis.formats.markdown_format import format_markdown
from simgrl_jax.analysis.plots import plot_comparison
from simgrl_jax.analysis.run_groups import RunEntry, group_runs
from simgrl_jax.analysis.run_loader import find_runs
from simgrl_jax.config.tid import parse_rho
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import expand_path, write_bytes, write_json

MANIFEST_NAME = ".report-files.json"


def report(
    folders: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    published: tables.PublishedColumns = "matching",
    rho: float | str = "auto",
) -> dict[str, Any]:
    """Writes tables and plots of all runs in or below `folders` to the directory `out`, replacing an earlier report.

    Args:
        published: Which published scores to show: those of the algorithms that were run, all, or none.
        rho: The TID quantile to show.

    Returns:
        The rows of the CSV files as `results`, `seeds`, `iqm` and `runs`; the written paths as `files`; and as
        `summary` the score tables and the excluded runs, in Markdown.
    """
    rho = parse_rho(rho)
    directories = [folders] if isinstance(folders, str | os.PathLike) else folders
    comparisons, entries = group_runs(find_runs(directories, rho))
    rows: dict[str, Any] = {"results": [], "seeds": [], "iqm": [], "runs": tables.make_run_rows(entries)}
    sections = [Section("Results", _format_status_counts(entries))]
    summary_sections = list(sections)
    for comparison in comparisons:
        aggregates = tables.compute_aggregates(comparison)
        tables_by_metric = [tables.make_score_tables(comparison, each, published, rho) for each in tables.METRIC_LABELS]
        all_tables = [table for metric_tables in tables_by_metric for table in metric_tables]
        if aggregates:
            all_tables.append(tables.make_aggregate_table(comparison, aggregates))
        text = comparison.description if all_tables else f"{comparison.description} No run has a final score."
        sections.append(Section(comparison.name, text, all_tables, plot_comparison(comparison, aggregates, rho)))
        summary_sections.append(Section(comparison.name, text, [each[0] for each in tables_by_metric if each]))
        rows["results"] += tables.make_score_rows(comparison, published)
        rows["seeds"] += tables.make_seed_rows(comparison)
        rows["iqm"] += tables.make_aggregate_rows(comparison, aggregates)
    if excluded := [entry for entry in entries if entry.status != "finished"]:
        text = "These runs are excluded from every mean, except at an earlier budget that a note names."
        summary_sections.append(Section("Runs", text, [tables.make_run_table(excluded)]))
    sections.append(Section("Runs", "Means include only finished runs.", [tables.make_run_table(entries)]))

    texts = {
        "index.html": format_html(sections),
        "results.md": format_markdown(sections),
        "results.tex": format_latex(sections),
    } | {f"{name}.csv": format_csv(csv_rows) for name, csv_rows in rows.items() if csv_rows}
    files = {name: text.encode() for name, text in texts.items()}
    for figure in (figure for section in sections for figure in section.figures):
        files |= {f"figures/{figure.name}.png": figure.png, f"figures/{figure.name}.pdf": figure.pdf}
    return rows | {"files": _replace_report(expand_path(out), files), "summary": format_markdown(summary_sections)}


def _format_status_counts(entries: Sequence[RunEntry]) -> str:
    counts = collections.Counter(entry.status for entry in reversed(entries))
    return f"{format_count(len(entries), 'run')}: {', '.join(f'{count} {status}' for status, count in counts.items())}."


def _replace_report(directory: Path, files: dict[str, bytes]) -> list[Path]:
    """Writes `files`, and removes the stale files of an earlier report. No other file is modified."""
    if directory.exists() and not directory.is_dir():
        raise Refusal(f"{directory} is a file. Give a directory for the report.")
    manifest_path = directory / MANIFEST_NAME
    try:
        previous_names = set(json.loads(manifest_path.read_bytes())) if manifest_path.exists() else set()
    except (ValueError, TypeError):
        raise Refusal(f"{manifest_path} is corrupt. Choose another directory for the report.") from None
    if conflicts := [name for name in files if name not in previous_names and (directory / name).exists()]:
        raise Refusal(
            f"{directory / conflicts[0]} is not from an earlier report. Move it, or choose another directory."
        )
    # The manifest is written first, so that an interrupted report can be replaced.
    write_json(manifest_path, sorted(previous_names | files.keys()))
    for name, content in files.items():
        write_bytes(directory / name, content)
    for path in [*directory.glob("*.csv"), *directory.glob("figures/*")]:
        if path.relative_to(directory).as_posix() in previous_names - files.keys():
            path.unlink()
    write_json(manifest_path, sorted(files))
    return [directory / name for name in files]
