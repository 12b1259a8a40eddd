"""Generates the payment history of a SQLite ledger, and a catalog file of services."""

import json
import sqlite3
import struct
import time
from contextlib import closing
from pathlib import Path

USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
PAYEE = "0x" + "1" * 40
HISTORY_MS = 90 * 86_400_000
SEQUENCE_CTE = "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)"
TIMESTAMP_SQL = f"(:now - {HISTORY_MS} + n * {HISTORY_MS} / :count)"
AGENT_AND_HOST_SQL = "'agent-' || (n % 20), 'host-' || (n % 199) || '.test'"

# Payments of one cent each, by 20 agents to 199 hosts over 90 days. One in 100 is undelivered.
INSERT_PAYMENTS = f"""{SEQUENCE_CTE}
    INSERT INTO payments (at_ms, agent, host, port, http_method, path, scheme, method, network, asset,
    pay_to, payer, nonce, amount_atomic, amount_usd, valid_before, fingerprint, presentations, basis, runs,
    testnet, state, delivery, status, latency_ms, transaction_id, recovered)
    SELECT {TIMESTAMP_SQL}, {AGENT_AND_HOST_SQL}, 443, 'GET', '/search', 'exact', 'eip3009',
    'eip155:8453', '{USDC}', '{PAYEE}', '{PAYEE}', printf('0x%064x', n), '10000', '0.01',
    {TIMESTAMP_SQL} / 1000 + 60, randomblob(32), 1, 'trusted', '', 0,
    iif(n % 100, 'settled', 'unknown'), iif(n % 100, 'delivered', 'undelivered'), iif(n % 100, 200, 500), n % 300,
    iif(n % 100, printf('0x%064x', n), NULL), 1 FROM numbers"""
INSERT_REFUSALS = f"""{SEQUENCE_CTE}
    INSERT INTO refusals (at_ms, agent, host, path, amount_usd, decision, code, message)
    SELECT {TIMESTAMP_SQL}, {AGENT_AND_HOST_SQL}, '/search', '0.01', 'block', 'paused',
    'Payments are paused.' FROM numbers"""
INSERT_TELEMETRY = f"""{SEQUENCE_CTE}
    INSERT INTO telemetry SELECT n, {TIMESTAMP_SQL} / 60000 * 60000, 'host-' || (n % 199) || '.test',
    'GET', '/search', 1, '200', 10, 50000, 9000 FROM numbers"""
INSERT_RECEIPTS = f"""{SEQUENCE_CTE}
    INSERT INTO receipts (id, at_ms, host, amount_usd, status)
    SELECT printf('0xf%063x', n), {TIMESTAMP_SQL}, 'host-' || (n % 199) || '.test', '0.01', 'settled' FROM numbers"""
INSERT_TOTALS = """INSERT INTO totals
    SELECT date(at_ms / 1000, 'unixepoch'), {}, printf('%.2f', count(*) / 100.0), count(*)
    FROM (SELECT at_ms, agent, host FROM payments UNION ALL SELECT at_ms, NULL, host FROM receipts)
    WHERE {} IS NOT NULL GROUP BY 1, 2"""
INSERT_PAYEES = "INSERT INTO payees SELECT host, 'eip155', pay_to, min(id) FROM payments GROUP BY host"
INSERT_DAY_STARTS = "INSERT INTO day_starts SELECT min(id), at_ms / 86400000 FROM payments GROUP BY 2"
INSERT_APPROVALS = f"""{SEQUENCE_CTE}
    INSERT INTO approvals SELECT printf('a%05d', n), randomblob(32), 'pending', :now, :now + 3600000,
    {AGENT_AND_HOST_SQL}, '/search', 'eip155:8453', '{USDC}', '{PAYEE}', '100000', '0.10',
    'unknown_trial_exceeded', 'Approval is required.', NULL, NULL, NULL FROM numbers"""


def populate_ledger(ledger: Path, payment_count: int, host_count: int) -> None:
    """Inserts `payment_count` payments, proportional related records, and scores for `host_count` hosts."""
    now_ms = int(time.time() * 1000)
    with closing(sqlite3.connect(ledger)) as database, database:
        for sql, divisor in [
            (INSERT_PAYMENTS, 1),
            (INSERT_REFUSALS, 10),
            (INSERT_TELEMETRY, 10),
            (INSERT_RECEIPTS, 100),
        ]:
            database.execute(sql, {"now": now_ms, "count": payment_count // divisor})
        for scope in ["'all'", "'agent:' || agent", "'host:' || host"]:
            database.execute(INSERT_TOTALS.format(scope, scope))
        database.execute(INSERT_PAYEES)
        if "day_starts" in read_schema(ledger):
            database.execute(INSERT_DAY_STARTS)
        evidence_sums = struct.pack("<18d", *[1.0] * 6, *[0.0] * 12)
        database.executemany(
            "INSERT INTO evidence VALUES (?, ?, ?)",
            ((f"host-{n}.test", now_ms, evidence_sums) for n in range(host_count)),
        )


def add_approval_requests(ledger: Path) -> None:
    """Inserts 20 pending approval requests. They expire, so each run inserts new ones."""
    with closing(sqlite3.connect(ledger)) as database, database:
        database.execute(INSERT_APPROVALS, {"now": int(time.time() * 1000), "count": 20})


def read_schema(ledger: Path) -> str:
    """Returns the SQL definitions of all objects in `ledger`."""
    with closing(sqlite3.connect(ledger)) as database:
        return str(database.execute("SELECT sql FROM sqlite_master ORDER BY name").fetchall())


def write_services(file: Path, count: int) -> None:
    """Writes `count` services to `file`, each on a distinct host, which is the worst case for ranking."""
    services = [
        {"endpoint": f"https://host-{n}.test/search", "category": "web_search", "priceUSDC": (1 + n % 20) / 1000}
        for n in range(count)
    ]
    file.write_text(json.dumps({"services": services}, indent=1))
