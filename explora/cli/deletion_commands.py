"""`explora erase` and `explora forget`: removing rows and invalidating cached responses."""

from argparse import Namespace

import explora
from explora.cli import CommandOutput
from explora.commands import cache_invalidation
from explora.config.loader import load_config
from explora.core.errors import ExploraError
from explora.privacy import erasure
from explora.privacy.row_lookup import RowLocation
from explora.report import summary_tables
from explora.report.page import refresh_report
from explora.report.terminal import print_line

MAX_LISTED_ROWS = 20


def run_erase(arguments: Namespace) -> CommandOutput:
    """Erase rows from the workspace, and run `select` if the config's prompt contained one."""
    config = load_config(arguments.config, arguments.set)
    if arguments.dry_run:
        plan = erasure.plan_erasure(config, arguments.rows)
        return plan, lambda _: print_line(_format_plan(plan))
    result = erasure.erase_rows(config, arguments.rows)
    refresh_report(config)
    counts = ", ".join(f"{kind} {count:,}" for kind, count in result["removed"].items() if count)
    lines = [f"Erased {', '.join(result['rows'])}. Deleted or rewritten: {counts or 'nothing'}."]
    lines += _format_same_text_rows(result)
    summary, untested_names = None, list(result["replaced"])
    if config.name in untested_names:
        try:
            summary = explora.select(arguments.config, arguments.set)
        except ExploraError as error:  # The erasure is complete, so the command has succeeded.
            lines.append(f"No replacement could be searched for: {error}")
        else:
            lines.append(summary_tables.format_headline(summary))
            if summary["status"] == "promoted":
                untested_names.remove(config.name)
    lines += [
        f"{name} serves its prompt without the row, untested, until its next select."
        for name in untested_names
    ]
    lines += ["Out of reach:", *(f"- {location}" for location in result["out_of_reach"])]
    text = "\n".join(lines)
    return {**result, "untested": untested_names, "summary": summary}, lambda _: print_line(text)


def run_forget(arguments: Namespace) -> CommandOutput:
    """Invalidate the cached responses to the requests that one run sent."""
    config = load_config(arguments.config, arguments.set)
    result = cache_invalidation.invalidate_run_responses(config, arguments.run)
    refresh_report(config)
    text = (
        f"Set aside {result['replies']:,} replies of run {result['run_id']}. "
        "The next select pays again for those it needs."
    )
    return result, lambda _: print_line(text)


def _format_plan(plan: erasure.ErasurePlan) -> str:
    lines = [
        "Nothing was changed. Without --dry-run, these rows would be erased:",
        *(_format_locations(plan["locations"]) or ["- only rows that no data file contains"]),
        *_format_same_text_rows(plan),
    ]
    return "\n".join(lines)


def _format_locations(locations: list[RowLocation]) -> list[str]:
    return [f"- {location['id']} ({location['source']})" for location in locations]


def _format_same_text_rows(plan: erasure.ErasurePlan) -> list[str]:
    if not (locations := plan["same_text"]):
        return []
    lines = [
        f"Other rows that hold the same text stay, unless you name their ids ({len(locations):,}):",
        *_format_locations(locations[:MAX_LISTED_ROWS]),
    ]
    if len(locations) > MAX_LISTED_ROWS:
        lines.append(f"- and {len(locations) - MAX_LISTED_ROWS:,} more, which --json lists")
    return lines
