-- Amounts are decimal text, since they can take 256 bits. Times ending in _ms are Unix milliseconds.

-- Purchases that are paid for and not delivered. A row goes when its purchase is.
CREATE TABLE holds (
    payment  INTEGER PRIMARY KEY,
    request  BLOB NOT NULL,           -- a hash of agent, method and URL
    contents BLOB NOT NULL,           -- a hash of payer and body
    target   BLOB NOT NULL,           -- a hash of origin and path, which on a route the request's hash leaves out
    carrier  TEXT,                    -- the process in which it is in flight, or NULL once it has ended undelivered
    until_ms INTEGER NOT NULL
) STRICT;

CREATE INDEX holds_by_request ON holds (request);

-- Each payment on a channel, with the channel's marks after it, as 32 bytes each.
CREATE TABLE channel_moves (
    payment  INTEGER PRIMARY KEY,
    channel  TEXT NOT NULL,
    deposit  TEXT,                    -- identifies the deposit's authorization
    deposits BLOB NOT NULL,
    voucher  BLOB NOT NULL
) STRICT;

CREATE INDEX channel_moves_by_channel ON channel_moves (channel);
CREATE INDEX channel_moves_by_deposit ON channel_moves (deposit) WHERE deposit IS NOT NULL;

CREATE TABLE payees (
    host    TEXT NOT NULL,
    chains  TEXT NOT NULL,            -- a CAIP-2 namespace, such as eip155
    pay_to  TEXT NOT NULL,
    payment INTEGER NOT NULL,         -- the first to this payee
    PRIMARY KEY (host, chains, pay_to)
) STRICT, WITHOUT ROWID;

CREATE TABLE payments (
    id              INTEGER PRIMARY KEY,
    at_ms           INTEGER NOT NULL,
    agent           TEXT NOT NULL,
    host            TEXT NOT NULL,
    port            INTEGER NOT NULL,
    http_method     TEXT NOT NULL,
    path            TEXT NOT NULL,
    scheme          TEXT NOT NULL,
    method          TEXT NOT NULL,
    network         TEXT NOT NULL,
    asset           TEXT NOT NULL,
    pay_to          TEXT NOT NULL,
    payer           TEXT NOT NULL,
    nonce           TEXT NOT NULL,
    amount_atomic   TEXT NOT NULL,
    amount_usd      TEXT NOT NULL,
    valid_before    INTEGER NOT NULL,
    fingerprint     BLOB,             -- NULL once released, so that the authorization can be admitted afresh
    presentations   INTEGER NOT NULL, -- requests that carry it and have not proved to be unsent
    basis           TEXT NOT NULL,    -- why it was allowed, or 'monitor'
    waived          TEXT,             -- the refusal that monitor mode set aside
    approval_id     TEXT,
    runs            TEXT NOT NULL,    -- the runs whose budgets it counts against, separated by spaces
    mandates        TEXT NOT NULL DEFAULT '', -- likewise
    testnet         INTEGER NOT NULL,
    state           TEXT NOT NULL,    -- reserved, settled, unknown or released
    delivery        TEXT NOT NULL,    -- pending, delivered or undelivered
    status          INTEGER,
    latency_ms      INTEGER,
    transaction_id  TEXT,
    recovered       INTEGER NOT NULL, -- whether the signature proves the chain and the token
    signed_usd      TEXT,             -- the signed maximum, once amount_usd has become what was charged
    charged_atomic  TEXT,
    proof           TEXT,             -- used, expired or owner: the last word on the money
    evidence        TEXT,             -- the block that was read, or the owner's reason
    proved_ms       INTEGER,
    check_after_ms  INTEGER NOT NULL DEFAULT 0,
    -- A smart wallet's signature may be for another chain, token or nonce than was stated, so no chain can clear it.
    awaits_chain    INTEGER AS (
        proof IS NULL AND state <> 'released' AND recovered AND network LIKE 'eip155:%'
        AND (scheme IN ('exact', 'upto', 'auth-capture') AND method IN ('eip3009', 'permit2')
             OR scheme = 'charge' AND method = 'evm/authorization')
    )
) STRICT;

CREATE INDEX payments_unproved ON payments (network, check_after_ms) WHERE awaits_chain;

-- The deadline leads, so new entries gather on the same few pages however long the history grows.
CREATE UNIQUE INDEX payments_by_authorization ON payments (valid_before, fingerprint);

-- Running sums, changed in the transaction that changes a payment. A decision never reads the history.
CREATE TABLE totals (
    day      TEXT NOT NULL,           -- a UTC date, or '' for a sum that does not renew
    scope    TEXT NOT NULL,
    usd      TEXT NOT NULL,
    payments INTEGER NOT NULL,
    PRIMARY KEY (day, scope)
) STRICT, WITHOUT ROWID;

CREATE TABLE approvals (
    id                  TEXT PRIMARY KEY,
    binding             BLOB NOT NULL, -- a hash of agent, host, whole path, network, asset, payee and amount
    state               TEXT NOT NULL, -- pending, approved, used, denied or allowance
    asked_ms            INTEGER NOT NULL,
    expires_ms          INTEGER NOT NULL,
    agent               TEXT NOT NULL,
    host                TEXT NOT NULL,
    path                TEXT NOT NULL,
    network             TEXT NOT NULL,
    asset               TEXT NOT NULL,
    pay_to              TEXT NOT NULL,
    amount_atomic       TEXT NOT NULL,
    amount_usd          TEXT NOT NULL,
    code                TEXT NOT NULL,
    message             TEXT NOT NULL,
    allowance_usd       TEXT,
    allowance_spent_usd TEXT
) STRICT;

CREATE INDEX approvals_by_binding ON approvals (binding, expires_ms);
CREATE INDEX approvals_by_state ON approvals (state, expires_ms);

CREATE TABLE refusals (
    id          INTEGER PRIMARY KEY,
    at_ms       INTEGER NOT NULL,
    agent       TEXT NOT NULL,
    host        TEXT NOT NULL,
    path        TEXT NOT NULL,
    amount_usd  TEXT,
    decision    TEXT NOT NULL,
    code        TEXT NOT NULL,
    message     TEXT NOT NULL,
    approval_id TEXT
) STRICT;

-- Holds a row while payments are paused.
CREATE TABLE pause (
    only     INTEGER PRIMARY KEY CHECK (only = 1),
    since_ms INTEGER NOT NULL
) STRICT;

-- Payments that were made elsewhere, as their receipts tell them.
CREATE TABLE receipts (
    id             TEXT PRIMARY KEY,  -- the transaction, or else a hash of the receipt
    at_ms          INTEGER NOT NULL,
    host           TEXT NOT NULL,
    path           TEXT,
    amount_usd     TEXT NOT NULL,
    status         TEXT NOT NULL,     -- settled, failed, pending or unknown; all count
    network        TEXT,
    payer          TEXT,
    pay_to         TEXT,
    transaction_id TEXT
) STRICT;
