"""Times every command, MCP tool and admin endpoint on small and large inputs, and prints a table."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

import case_coverage
import cases
import mocks
from environment import SIZES, BenchEnvironment
from measure import Measurement


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/scale", description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("directory", type=Path, help="where the inputs are built and cached")
    parser.add_argument("--only", default="", help="a pattern for the sections of cases.txt to run")
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--verbose", action="store_true", help="report each case as it ends")
    args = parser.parse_args()

    sizes = [args.size] if args.size else list(SIZES)
    all_cases = cases.read_cases()
    selected_cases = [case for case in all_cases if re.search(args.only, case.section)]
    measurements: dict[str, dict[str, Measurement]] = {}
    errors: list[str] = []
    with mocks.run_mock_server() as mock_url:
        for size in sizes:
            environment = BenchEnvironment(args.binary.resolve(), args.directory.resolve(), size, mock_url)
            for case, measurement in cases.run_cases(environment, selected_cases):
                if args.verbose:
                    usage = f"{measurement.cpu_seconds:6.2f} s {measurement.peak_kib >> 10:4} MiB"
                    print(f"{usage}  {case.text[:70]}", file=sys.stderr)
                if measurement.error:
                    errors.append(f"{size}: {case.text}: {measurement.error}")
                elif case.is_timed:
                    measurements.setdefault(case.text, {})[size] = measurement
        print(render_table(measurements, sizes))
        for error in errors:
            print(f"FAILED {error}", file=sys.stderr)
        missing = case_coverage.find_uncovered(environment, all_cases)
    for name in missing:
        print(f"NO CASE for {name}", file=sys.stderr)
    return 1 if errors or missing else 0


def render_table(measurements: dict[str, dict[str, Measurement]], sizes: list[str]) -> str:
    """Returns a Markdown table of `measurements` by case and size, in descending order of CPU time."""
    headings = ["Case"] + [f"{metric}, {size}" for size in sizes for metric in ("CPU ms", "Wall ms", "Peak MiB")]
    rows = [headings, ["---"] * len(headings)]
    slowest_first = sorted(measurements, key=lambda text: -max(run.cpu_seconds for run in measurements[text].values()))
    for text in slowest_first:
        name = text if len(text) <= 70 else text[:69] + "…"
        row = ["`" + name.replace("|", "\\|") + "`"]
        for size in sizes:
            row += format_cells(measurements[text].get(size))
        rows.append(row)
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def format_cells(measurement: Measurement | None) -> list[str]:
    """Returns the CPU, wall time and memory cells of `measurement`, which is None for a failed case."""
    if measurement is None:
        return ["failed"] * 3
    values = (measurement.cpu_seconds * 1000, measurement.wall_seconds * 1000, measurement.peak_kib / 1024)
    return [f"{value:,.0f}" for value in values]


if __name__ == "__main__":
    sys.exit(main())
