"""Sets up the home directory and the project of a run. The inputs are built once and restored before each run."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from datetime import date, timedelta
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import ledger_fixture
import project_fixture


class InputSize(NamedTuple):
    """The number of items of each kind in the generated inputs."""

    payment_count: int
    service_count: int
    file_count: int
    record_count: int
    memory_row_count: int


SIZES = {"small": InputSize(1000, 20, 200, 100, 200), "large": InputSize(1_000_000, 20_000, 200_000, 100_000, 100_000)}
ADMIN_TOKEN = "a-throwaway-admin-token"
CHECK_COMMAND = "test -f part0/module0/file0.rs"
POLICY_TEMPLATE = """
routes = [{{ name = "r", endpoints = ["https://host-1.test/", "https://host-2.test/"] }}]
payments = {{ max_daily = "1000", trusted_domains = ["good.test"], mandate_signers = ["{signer}"] }}
directory = {{ signers = ["{signer}"] }}
network = {{ allow_private = ["127.0.0.1"] }}
wallet = {{ key_file = "wallet.key" }}
alerts = {{ webhook = "{mock_url}/alert" }}
"""


class BenchEnvironment:
    """The directories and environment variables in which the cases of one input size run."""

    def __init__(self, binary: Path, directory: Path, size: str, mock_url: str) -> None:
        self.binary = str(binary)
        self.size = SIZES[size]
        self.cache_directory = directory / size / "kept"
        self.project = directory / size / "project"
        self.output_directory = directory / size / "out"
        home = self.output_directory / "home"
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.output_directory),
            "SENTINEL": self.binary,
            "SENTINEL_HOME": str(home),
            "SENTINEL_PROJECT": str(self.project),
            "SENTINEL_ADMIN_TOKEN": ADMIN_TOKEN,
            "SENTINEL_BAZAAR_URL": f"{mock_url}/bazaar/{self.size.service_count}",
            "WATERMARKS_SERVICE_URL": mock_url,
            "OPENAI_BASE_URL": f"{mock_url}/v1",
            "OPENAI_API_KEY": "throwaway",
            "OUT": str(self.output_directory),
            # KEPT is the cache directory, and LAST is the ID of the last payment.
            "KEPT": str(self.cache_directory),
            "CHECK": CHECK_COMMAND,
            "LAST": str(self.size.payment_count),
            "PROXY": find_free_address(),
            "ADMIN": find_free_address(),
        }
        for role in ("AUTHOR", "COMMITTER"):
            self.env |= {f"GIT_{role}_NAME": "a", f"GIT_{role}_EMAIL": "a@example.com"}
        shutil.rmtree(self.output_directory, ignore_errors=True)
        for path in (self.cache_directory, self.project, self.output_directory):
            path.mkdir(parents=True, exist_ok=True)
        self.set_up_home(home, mock_url)
        self.set_up_project()

    def run_shell(self, script: str) -> str:
        """Runs `script` in the project directory and returns its stdout. Raises an error if it fails."""
        command_line = ["bash", "-eo", "pipefail", "-c", script]
        process = subprocess.run(
            command_line, cwd=self.project, env=self.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
        process.check_returncode()
        return process.stdout.decode().strip()

    def set_up_home(self, home: Path, mock_url: str) -> None:
        """Initializes `home` with a wallet, a policy and a populated ledger."""
        self.run_shell(f'SENTINEL_SET_ADMIN_TOKEN={ADMIN_TOKEN} "$SENTINEL" init')
        self.run_shell('"$SENTINEL" pause; "$SENTINEL" resume')
        signer = json.loads(self.run_shell('"$SENTINEL" wallet new --unencrypted --json'))["address"]
        key = (home / "wallet.key").read_text().strip()
        self.env |= {"SIGNER": signer} | {
            f"SENTINEL_{purpose}_KEY": key for purpose in ("ATTEST", "DIRECTORY", "MANDATE")
        }
        (home / "sentinel.toml").write_text(POLICY_TEMPLATE.format(signer=signer, mock_url=mock_url))
        ledger = home / "ledger.db"
        # The cache is keyed by schema, so that builds with different tables do not share a ledger.
        schema_hash = hashlib.sha256(ledger_fixture.read_schema(ledger).encode()).hexdigest()[:8]
        cached_ledger = self.cache_directory / f"ledger-{schema_hash}.db"
        if cached_ledger.exists():
            shutil.copyfile(cached_ledger, ledger)
        else:
            run_in_subprocess(lambda: self.build_ledger(ledger))
            Path(shutil.copyfile(ledger, self.cache_directory / "part")).rename(cached_ledger)
        ledger_fixture.add_approval_requests(ledger)
        # LATELY is a recent date for `--since`: nine days before the ledger was generated.
        self.env["LATELY"] = str(date.fromtimestamp(cached_ledger.stat().st_mtime) - timedelta(days=9))

    def build_ledger(self, ledger: Path) -> None:
        """Imports the generated services into `ledger` and inserts the payment history."""
        ledger_fixture.write_services(self.cache_directory / "services.json", self.size.service_count)
        self.run_shell('"$SENTINEL" routescore import "$KEPT/services.json"')
        ledger_fixture.populate_ledger(ledger, self.size.payment_count, self.size.service_count)

    def set_up_project(self) -> None:
        """Restores the project to its initial state, and builds it first if it is not cached."""
        if not (self.cache_directory / ".sentinel").exists():
            run_in_subprocess(self.build_project)
        self.run_shell('git reset -q --hard base; git clean -qffdx; cp -a "$KEPT/.sentinel" "$KEPT/MEMORY.md" .')

    def build_project(self) -> None:
        """Generates the git repository, and caches its evidence log and MEMORY.md."""
        shutil.rmtree(self.project)
        project_fixture.write_source_files(self.project, self.size.file_count)
        self.run_shell(
            """git init -q -b main; git config gc.auto 0; git add -A; git commit -qm a; git tag base
            "$SENTINEL" verify run "$CHECK" """
        )
        project_fixture.repeat_last_record(self.project / ".sentinel/log.jsonl", self.size.record_count)
        project_fixture.write_memory(self.cache_directory / "MEMORY.md", self.size.memory_row_count)
        self.run_shell('"$SENTINEL" verify run "$CHECK"; mv .sentinel "$KEPT"')


def run_in_subprocess(build: Callable[[], None]) -> None:
    """Calls `build` in a child process, because Linux counts the peak memory of this process towards that of every
    command that it starts.
    """
    print("Building the inputs, which are cached for later runs.", file=sys.stderr)
    process = get_context("fork").Process(target=build)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit("The inputs could not be built.")


def find_free_address() -> str:
    """Returns a loopback address with an unused port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"
