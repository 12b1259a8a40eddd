#!/usr/bin/env python3
"""Fills fuzz/corpus from the test captures and vectors, and copies Cargo.lock to pin the released dependencies."""

from __future__ import annotations

import base64
import hashlib
import json
import re
import shutil
from pathlib import Path

FUZZ_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY = FUZZ_DIRECTORY.parent
TESTS_DIRECTORY = REPOSITORY / "tests"
TARGET_BY_HEADER = {
    "payment-signature": "x402",
    "x-payment": "x402",
    "authorization": "mpp",
    "payment-required": "challenge",
    "payment-response": "challenge",
    "x-payment-response": "challenge",
    "payment-receipt": "challenge",
}


def write_seed(target: str, data: str | bytes) -> None:
    """Adds `data` to the corpus of `target`, in a file named after its hash."""
    content = data.encode() if isinstance(data, str) else data
    directory = FUZZ_DIRECTORY / "corpus" / target
    directory.mkdir(parents=True, exist_ok=True)
    (directory / hashlib.sha256(content).hexdigest()[:16]).write_bytes(content)


def seed_header(name: str, value: str) -> None:
    """Seeds the targets that parse the header `name` with `value`, both encoded and decoded."""
    if name.endswith("payment-response"):
        write_seed("receipts", value)
        write_seed("receipts", base64.b64decode(value))
    if name == "www-authenticate":
        write_seed("challenge", value)
    elif name in TARGET_BY_HEADER and not value.startswith("Bearer "):
        write_seed(TARGET_BY_HEADER[name], value)
        write_seed(TARGET_BY_HEADER[name], base64.urlsafe_b64decode(value.removeprefix("Payment ") + "=="))


def seed_policies() -> None:
    """Seeds the `policy` target with the default policy and its commented-out examples."""
    default_policy = (REPOSITORY / "config/sentinel.toml").read_text()
    examples = re.sub(r"(?m)^# | +#.*", "", default_policy[default_policy.index("\nmode") :])
    for table in (examples, *examples.split("\n\n")):
        write_seed("policy", table)
    write_seed("policy", "[rpc]\nbase = 'https://me:key@node.test:8545/v2?k=1'\n'eip155:10' = { url_env = 'NODE' }")
    write_seed("policy", "[payments]\nmax_validity = '1h 30m'\nmax_daily = 0.1\ndenied_domains = ['*.a.test', '[::1]']")


def seed_receipts() -> None:
    """Seeds the `receipts` target with a JSON array and with JSON Lines."""
    receipt = {
        "receiptId": "x402_1",
        "domain": "A.test",
        "endpoint": "https://a.test/b?key=1",
        "amountUSDC": 0.01,
        "payTo": "0xAB",
        "settlementStatus": "pending",
        "observedAt": "2027-01-31T14:00:00+02:00",
    }
    atomic_receipt = {"amount": "500", "network": "base", "asset": "USDC", "resource": {"url": "https://a.test/b#c"}}
    write_seed("receipts", json.dumps([receipt, atomic_receipt], indent=1))
    write_seed("receipts", f"{json.dumps(receipt)}\r\n{json.dumps(atomic_receipt)}")


def seed_node_responses() -> None:
    """Seeds the `node_reply` target with JSON-RPC results and an error."""
    for result in ("0x14a34", "0x" + "00" * 32, None, {"number": "0x1", "logs": [{"data": "0x"}]}):
        write_seed("node_reply", json.dumps({"jsonrpc": "2.0", "id": 7, "result": result}))
    write_seed("node_reply", json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "no"}}))


def seed_bundles() -> None:
    """Seeds the `bundle` target with bundles and inclusion proofs, with and without a signature."""
    item = {"amount_usd": "0.01", "id": "1", "salt": "00", "type": "payment"}
    item_digest = hashlib.sha256(json.dumps(item, separators=(",", ":")).encode()).digest()
    root = "0x" + hashlib.sha256(b"\0" + item_digest).hexdigest()
    header = {"created_at": "2027-01-31T14:00:00Z", "since": None, "item_count": 1, "merkle_root": root}
    signed_header = {**header, "item_count": 2, "signer": "0x" + "11" * 20, "signature": "0x" + "1b" * 65}
    for variant, path in ((header, []), (signed_header, [root])):
        write_seed("bundle", json.dumps({"format": "sentinel-bundle/1", "items": [item], "header": variant}))
        proof = {"format": "sentinel-proof/1", "item": item, "index": 0, "path": path, "header": variant}
        write_seed("bundle", json.dumps(proof))
    write_seed(
        "bundle",
        json.dumps({"format": "sentinel-bundle/1", "items": [item], "header": {**signed_header, "item_count": 1}}),
    )


def seed_mandates() -> None:
    """Seeds the `mandate` target with a signed mandate."""
    write_seed("mandate", (TESTS_DIRECTORY / "fixtures/0.1.0/mandate.json").read_text())


def seed_catalogs() -> None:
    """Seeds the `catalog` target with service files in JSON and YAML, and with a Bazaar page."""
    service = {"name": "A", "category": "search", "endpoint": "https://a.test/v1?k", "priceUSDC": "0.01"}
    write_seed("catalog", json.dumps({"services": [service]}))
    write_seed(
        "catalog", "services:\n  - domain: a.test:8443\n    endpoint: /b\n    network: base\n    mimeType: text/csv\n"
    )
    offer = {"scheme": "exact", "network": "base", "amount": "1", "asset": "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"}
    item = {"resource": "https://a.test/b", "type": "http", "description": "Web search", "accepts": [offer]}
    write_seed("catalog", json.dumps({"items": [item], "pagination": {"total": 1}}))


def seed_tasks() -> None:
    """Seeds the `tasks` target with Markdown and JSON task files."""
    write_seed(
        "tasks", "---\nname: a\n---\n## Phase 1\n- [x] GP-1 A\n  - Verify: `b`\n- [ ] T2 [P] C (depends on GP-1)\n"
    )
    write_seed(
        "tasks", "# A\n<!-- b -->\n```\nc\n```\n- [ ] GA-1 D\n- [ ] ~~GA-2 E~~\n- [ ] GA-3 F\n  - Depends on: GA-1\n"
    )
    write_seed("tasks", json.dumps([{"title": "A"}, {"title": "B", "depends_on": [1]}]))


def seed_shell_commands() -> None:
    """Seeds the `shell` target with the commands of the guard's unit tests."""
    for command_file in (REPOSITORY / "crates/sentinel-guard/src/tests").glob("*.txt"):
        for command in command_file.read_text().splitlines():
            write_seed("shell", command)


def seed_captures() -> None:
    """Seeds the payment targets with the bodies and headers of the captured exchanges."""
    for capture in TESTS_DIRECTORY.glob("captures/*.json"):
        for exchange in json.loads(capture.read_text())["exchanges"]:
            for side, target in (("request", "body"), ("response", "challenge")):
                write_seed(target, exchange[side]["body"])
                for name, value in exchange[side]["headers"]:
                    seed_header(name.lower(), value)


def seed_vectors() -> None:
    """Seeds the payment targets with the signed test vectors."""
    for vector in json.loads((TESTS_DIRECTORY / "vectors/vectors.json").read_text()):
        for target in vector.keys() & {"x402", "mpp"}:
            write_seed(target, json.dumps(vector[target]))
        if call := vector.get("rpc"):
            write_seed("body", json.dumps(call))
            write_seed("rpc", json.dumps(call["params"]))
            transaction, *options = call["params"]
            if options == [{"encoding": "base64"}]:
                write_seed("rpc", base64.b64decode(transaction))
            elif call["method"].startswith("eth_sendRaw"):
                write_seed("rpc", bytes.fromhex(transaction[2:]))

    write_seed("x402", (TESTS_DIRECTORY / "vectors/circle-gateway.json").read_bytes())
    for payment in json.loads((TESTS_DIRECTORY / "vectors/solana-v1-and-splits.json").read_text()).values():
        write_seed("x402", json.dumps(payment))
        write_seed("rpc", base64.b64decode(payment["payload"]["transaction"]))


def seed_values_and_streams() -> None:
    """Seeds the `values` and `streams` targets."""
    for value in ("10000", "0.25", "Bücher.example.", "seller.test:443", "[2001:db8::1]:8402", "192.0.2.1"):
        write_seed("values", value)
    for stream in (b"GET / HTTP/1.1\r\n", b'data: {"id":1,"result":{}}\r\n\r\n', b"\x81\x82\x01\x02\x03\x04hi"):
        write_seed("streams", stream)


def seed_edit_batches() -> None:
    """Seeds the `blocks` target with a batch in each syntax."""
    write_seed("blocks", (TESTS_DIRECTORY / "suite/editing/file-actions.txt").read_bytes())
    write_seed("blocks", json.dumps([{"path": "a", "operation": "CREATE", "description": "d", "content": "x"}]))


def main() -> None:
    seed_mandates()
    seed_catalogs()
    seed_tasks()
    seed_shell_commands()
    seed_bundles()
    seed_policies()
    seed_receipts()
    seed_node_responses()
    seed_captures()
    seed_vectors()
    seed_values_and_streams()
    seed_edit_batches()
    shutil.copy(REPOSITORY / "Cargo.lock", FUZZ_DIRECTORY)


if __name__ == "__main__":
    main()
