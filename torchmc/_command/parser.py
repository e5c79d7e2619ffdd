"""The commands and their arguments. Each imports only what it needs, so that it starts quickly."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from torchmc._command.status import status_lines
from torchmc._core.wording import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="torchmc", description="Look at a run of torchmc.")
    commands = parser.add_subparsers(dest="command", required=True)
    status = commands.add_parser("status", help="say where a live or finished run stands")
    report = commands.add_parser("report", help="write one HTML file about a saved run")
    for command in status, report:
        command.add_argument("path", type=Path, help="a checkpoint or a saved result")
    report.add_argument("-o", "--output", type=Path, help="by default run.html, for run.pt")
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        path = options.path.expanduser().resolve()
        for line in (
            status_lines(path) if options.command == "status" else [_report(path, options.output)]
        ):
            print(printable(line), flush=True)
    except (OSError, ValueError, ImportError) as error:
        words = f"{error.filename}: {error.strerror}" if getattr(error, "filename", None) else error  # type: ignore[union-attr]
        print(printable(f"torchmc: {words}"), file=sys.stderr)
        return 1
    return 0


def _report(path: Path, output: Path | None) -> str:
    from torchmc._report import report
    from torchmc._results import load

    return str(report(load(path), None, output or path.with_suffix(".html"), title=path.name))
