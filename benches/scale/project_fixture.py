"""Generates the source files, the evidence log and the MEMORY.md of a project."""

import hashlib
import json
from pathlib import Path


def build_source_path(number: int) -> str:
    """Returns the relative path of source file `number`. Each directory has 50 files."""
    return f"part{number // 2000}/module{number // 50 % 40}/file{number % 50}.rs"


def build_source_text(number: int) -> str:
    """Returns the content of source file `number`. Only 500 contents exist, so git writes few objects."""
    return f"pub fn f{number % 500}() {{}}\n"


def write_source_files(root: Path, file_count: int) -> None:
    """Writes `file_count` source files under `root`."""
    for number in range(file_count):
        file = root / build_source_path(number)
        if number % 50 == 0:
            file.parent.mkdir(parents=True)
        file.write_text(build_source_text(number))


def repeat_last_record(log: Path, count: int) -> None:
    """Appends `count` copies of the last record to `log`, each with 1 KB of output and a valid hash chain."""
    record = json.loads(log.read_text().splitlines()[-1])
    previous_id = record.pop("id")
    record["data"]["stdout"] = "test module::case ... ok\n" * 40
    with log.open("a") as log_file:
        for _ in range(count):
            record["prev"] = [previous_id]
            hashed_suffix = json.dumps(record, separators=(",", ":"))[1:]
            previous_id = hashlib.sha256(hashed_suffix.encode()).hexdigest()
            log_file.write(f'{{"id":"{previous_id}",{hashed_suffix}\n')


def write_memory(file: Path, row_count: int) -> None:
    """Writes a MEMORY.md of `row_count` rows: 10% facts, 10% file records and 80% other actions."""
    row_prefix = "| 2026-02-03 09:15:00 |"
    tenth_count = row_count // 10
    with file.open("w") as memory_file:
        memory_file.write("| Timestamp | Category | Key | Value |\n|---|---|---|---|\n")
        memory_file.writelines(f"{row_prefix} fact | key{n} | value {n} |\n" for n in range(tenth_count))
        memory_file.write("\n| Timestamp | Action | Verified Result |\n|---|---|---|\n")
        memory_file.writelines(
            f"{row_prefix} chat: question{n} about the parser | ✅ answered |\n" for n in range(8 * tenth_count)
        )
        for number in range(tenth_count):
            path = build_source_path(number)
            content = build_source_text(number).encode()
            memory_file.write(f"{row_prefix} CREATE: {path} | ✅ verified |\n\n")
            memory_file.write(f"<!-- mythos:file\nop=CREATE\npath={path}\n")
            memory_file.write(f"exists=true\nsha256={hashlib.sha256(content).hexdigest()}\nsize={len(content)}\n-->\n")
