"""Finds the commands, MCP tools and admin endpoints that no case runs."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from cases import Case, call_mcp_server
from environment import BenchEnvironment

ADMIN_SOURCE_DIRECTORY = Path(__file__).parents[2] / "crates/sentinel-admin/src"


def find_uncovered(environment: BenchEnvironment, cases: list[Case]) -> list[str]:
    """Returns the names of the commands, MCP tools and admin endpoints that none of `cases` runs."""
    top_level_commands = json.loads(environment.run_shell('"$SENTINEL" commands --json'))
    patterns = {
        name: rf"(serve )?{name}( |$)"
        for command in top_level_commands
        for name in list_subcommands(environment, command["name"])
    }
    for tool in json.loads(call_mcp_server(environment, "tools/list", {})[1])["result"]["tools"]:
        patterns[tool["name"]] = rf"tool {tool['name'].removeprefix('sentinel_')}( |$)"
    for source in ADMIN_SOURCE_DIRECTORY.rglob("*.rs"):
        for path in re.findall(r'\.route\(\s*"([^"]+)"', source.read_text()):
            patterns[path] = "(GET|POST) " + re.sub(r"\{\w+\}", "[^/ ]+", path) + "([ ?]|$)"
    return [name for name, pattern in patterns.items() if not any(re.match(pattern, case.text) for case in cases)]


def list_subcommands(environment: BenchEnvironment, name: str) -> Iterator[str]:
    """Yields the command `name` and, recursively, its subcommands."""
    yield name
    listing = environment.run_shell(f'"$SENTINEL" {name} --help').partition("\nCommands:\n")[2].partition("\n\n")[0]
    for subcommand in re.findall(r"^  (\S+)", listing, re.MULTILINE):
        if subcommand != "help":
            yield from list_subcommands(environment, f"{name} {subcommand}")
