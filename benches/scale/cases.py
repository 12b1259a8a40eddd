"""Parses and runs the cases in cases.txt. The header of that file describes its format."""

import json
import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from string import Template
from typing import NamedTuple

import measure
from environment import ADMIN_TOKEN, BenchEnvironment
from measure import Measurement

MCP_INITIALIZE_PARAMS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "scale", "version": "1"},
}


class Case(NamedTuple):
    """One line of cases.txt."""

    section: str
    text: str
    expected_exit_codes: list[int]

    @property
    def is_timed(self) -> bool:
        return not self.text.startswith("!")


def read_cases() -> list[Case]:
    """Returns the cases of cases.txt in file order."""
    cases = []
    section = ""
    for line in Path(__file__).with_name("cases.txt").read_text().replace("\\\n", "").splitlines():
        if line.startswith("["):
            section = line.strip("[]")
        elif line and not line.startswith("#"):
            text, _, expected_exit_codes = line.partition(" => ")
            cases.append(Case(section, text, [int(code) for code in expected_exit_codes.split()] or [0]))
    return cases


def run_cases(environment: BenchEnvironment, cases: list[Case]) -> Iterator[tuple[Case, Measurement]]:
    """Runs `cases` in order, and yields each with its measurement. A `stop` line yields nothing."""
    with ExitStack() as servers:
        pid = 0
        for case in cases:
            kind, _, arguments = Template(case.text).safe_substitute(environment.env).partition(" ")
            try:
                if kind.startswith("!"):
                    environment.env[kind[1:] or "_"] = environment.run_shell(case.text.partition(" ")[2])
                    measurement = Measurement()
                elif kind == "serve":
                    servers.close()
                    pid, measurement = start_server(environment, arguments, servers)
                elif kind == "stop":
                    servers.close()
                    continue
                elif kind in ("GET", "POST"):
                    measurement = measure_endpoint(environment, pid, kind, arguments)
                elif kind == "tool":
                    measurement = measure_tool_call(environment, arguments)
                else:
                    command_line, _, stdin = f"{kind} {arguments}".partition(" <<< ")
                    measurement = measure_command(
                        environment, shlex.split(command_line, comments=True), stdin, case.expected_exit_codes
                    )
            except (OSError, subprocess.CalledProcessError) as error:
                measurement = Measurement(error=str(error))
            yield case, measurement


def measure_command(
    environment: BenchEnvironment, command_line: list[str], stdin: str, expected_exit_codes: list[int]
) -> Measurement:
    """Measures sentinel with the arguments `command_line` and the input `stdin`."""
    (environment.output_directory / "stdin").write_text(stdin)
    with (environment.output_directory / "stdin").open("rb") as stdin_file:
        return measure.measure_process(
            [environment.binary, *command_line],
            environment.project,
            environment.env,
            stdin_file,
            environment.output_directory / "last",
            expected_exit_codes,
        )


def call_mcp_server(environment: BenchEnvironment, method: str, params: object) -> tuple[Measurement, str]:
    """Starts an MCP server for one request, and returns its measurement and its response."""
    requests = [
        {"id": 0, "method": "initialize", "params": MCP_INITIALIZE_PARAMS},
        {"id": 1, "method": method, "params": params},
    ]
    lines = [json.dumps({"jsonrpc": "2.0", **request}) for request in requests]
    measurement = measure_command(environment, ["mcp"], "\n".join(lines) + "\n", [0])
    return measurement, (environment.output_directory / "last").read_text().partition("\n")[2]


def measure_tool_call(environment: BenchEnvironment, call: str) -> Measurement:
    """Measures `call`, which is a tool name followed by optional JSON arguments."""
    name, _, arguments = call.partition(" ")
    measurement, response = call_mcp_server(
        environment, "tools/call", {"name": f"sentinel_{name}", "arguments": json.loads(arguments or "{}")}
    )
    has_succeeded = '"result":' in response[:50] and not re.search(r'"isError":\s*true', response)
    if has_succeeded:
        return measurement
    return measurement._replace(error=measurement.error or response[:400] or "no response")


def start_server(environment: BenchEnvironment, arguments: str, servers: ExitStack) -> tuple[int, Measurement]:
    """Starts a server that `servers` will stop, and returns its PID and the measurement of its startup."""
    log_path = environment.output_directory / "server.log"
    log = servers.enter_context(log_path.open("wb"))
    server = subprocess.Popen(
        [environment.binary, *shlex.split(arguments)],
        cwd=environment.project,
        env=environment.env,
        stdout=log,
        stderr=log,
    )
    servers.callback(server.wait)
    servers.callback(server.terminate)

    def wait_until_ready() -> str:
        deadline = time.monotonic() + measure.TIMEOUT_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            try:
                return send_admin_request(environment, "GET", "/readyz", "")
            except ConnectionError:
                time.sleep(0.002)
        raise OSError(f"the server did not start: {measure.read_excerpt(log_path)}")

    return server.pid, measure.measure_request(server.pid, wait_until_ready)


def measure_endpoint(environment: BenchEnvironment, pid: int, method: str, request: str) -> Measurement:
    """Measures the server `pid` during `request`, which is a path followed by an optional body."""
    path, _, body = request.partition(" ")
    return measure.measure_request(pid, lambda: send_admin_request(environment, method, path, body))


def send_admin_request(environment: BenchEnvironment, method: str, path: str, body: str) -> str:
    """Sends a request to the admin port, and returns an error message, or an empty string for status 200."""
    with closing(HTTPConnection(environment.env["ADMIN"], timeout=measure.TIMEOUT_SECONDS)) as connection:
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": "application/json"}
        connection.request(method, path, body or None, headers)
        response = connection.getresponse()
        excerpt = response.read(400)
        while response.read(1 << 16):
            pass
        return "" if response.status == 200 else f"status {response.status}: {excerpt!r}"
