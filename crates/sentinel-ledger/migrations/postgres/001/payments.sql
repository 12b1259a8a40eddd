-- Amounts are decimal text, since they can take 256 bits. Times ending in _ms are Unix milliseconds.

-- Purchases that are paid for and not delivered. A row goes when its purchase is.
CREATE TABLE holds (
    payment  BIGINT PRIMARY KEY,
    request  BYTEA NOT NULL,           -- a hash of agent, method and URL
    contents BYTEA NOT NULL,           -- a hash of payer and body
    target   BYTEA NOT NULL,           -- a hash of origin and path, which on a route the request's hash leaves out
    carrier  TEXT COLLATE "C",                    -- the process in which it is in flight, or NULL once it has ended undelivered
    until_ms BIGINT NOT NULL
);

CREATE INDEX holds_by_request ON holds (request);

-- Each payment on a channel, with the channel's marks after it, as 32 bytes each.
CREATE TABLE channel_moves (
    payment  BIGINT PRIMARY KEY,
    channel  TEXT COLLATE "C" NOT NULL,
    deposit  TEXT COLLATE "C",                    -- identifies the deposit's authorization
    deposits BYTEA NOT NULL,
    voucher  BYTEA NOT NULL
);

CREATE INDEX channel_moves_by_channel ON channel_moves (channel);
CREATE INDEX channel_moves_by_deposit ON channel_moves (deposit) WHERE deposit IS NOT NULL;

CREATE TABLE payees (
    host    TEXT COLLATE "C" NOT NULL,
    chains  TEXT COLLATE "C" NOT NULL,            -- a CAIP-2 namespace, such as eip155
    pay_to  TEXT COLLATE "C" NOT NULL,
    payment BIGINT NOT NULL,         -- the first to this payee
    PRIMARY KEY (host, chains, pay_to)
);

CREATE TABLE payments (
    id              BIGINT PRIMARY KEY,
    at_ms           BIGINT NOT NULL,
    agent           TEXT COLLATE "C" NOT NULL,
    host            TEXT COLLATE "C" NOT NULL,
    port            BIGINT NOT NULL,
    http_method     TEXT COLLATE "C" NOT NULL,
    path            TEXT COLLATE "C" NOT NULL,
    scheme          TEXT COLLATE "C" NOT NULL,
    method          TEXT COLLATE "C" NOT NULL,
    network         TEXT COLLATE "C" NOT NULL,
    asset           TEXT COLLATE "C" NOT NULL,
    pay_to          TEXT COLLATE "C" NOT NULL,
    payer           TEXT COLLATE "C" NOT NULL,
    nonce           TEXT COLLATE "C" NOT NULL,
    amount_atomic   TEXT COLLATE "C" NOT NULL,
    amount_usd      TEXT COLLATE "C" NOT NULL,
    valid_before    BIGINT NOT NULL,
    fingerprint     BYTEA,             -- NULL once released, so that the authorization can be admitted afresh
    presentations   BIGINT NOT NULL, -- requests that carry it and have not proved to be unsent
    basis           TEXT COLLATE "C" NOT NULL,    -- why it was allowed, or 'monitor'
    waived          TEXT COLLATE "C",             -- the refusal that monitor mode set aside
    approval_id     TEXT COLLATE "C",
    runs            TEXT COLLATE "C" NOT NULL,    -- the runs whose budgets it counts against, separated by spaces
    mandates        TEXT COLLATE "C" NOT NULL DEFAULT '', -- likewise
    testnet         BIGINT NOT NULL,
    state           TEXT COLLATE "C" NOT NULL,    -- reserved, settled, unknown or released
    delivery        TEXT COLLATE "C" NOT NULL,    -- pending, delivered or undelivered
    status          BIGINT,
    latency_ms      BIGINT,
    transaction_id  TEXT COLLATE "C",
    recovered       BIGINT NOT NULL, -- whether the signature proves the chain and the token
    signed_usd      TEXT COLLATE "C",             -- the signed maximum, once amount_usd has become what was charged
    charged_atomic  TEXT COLLATE "C",
    proof           TEXT COLLATE "C",             -- used, expired or owner: the last word on the money
    evidence        TEXT COLLATE "C",             -- the block that was read, or the owner's reason
    proved_ms       BIGINT,
    check_after_ms  BIGINT NOT NULL DEFAULT 0,
    -- A smart wallet's signature may be for another chain, token or nonce than was stated, so no chain can clear it.
    awaits_chain    BOOLEAN GENERATED ALWAYS AS (
        proof IS NULL AND state <> 'released' AND recovered = 1 AND network LIKE 'eip155:%'
        AND (scheme IN ('exact', 'upto', 'auth-capture') AND method IN ('eip3009', 'permit2')
             OR scheme = 'charge' AND method = 'evm/authorization')
    ) STORED
);

CREATE INDEX payments_unproved ON payments (network, check_after_ms) WHERE awaits_chain;

-- The deadline leads, so new entries gather on the same few pages however long the history grows.
CREATE UNIQUE INDEX payments_by_authorization ON payments (valid_before, fingerprint);

-- Running sums, changed in the transaction that changes a payment. A decision never reads the history.
CREATE TABLE totals (
    day      TEXT COLLATE "C" NOT NULL,           -- a UTC date, or '' for a sum that does not renew
    scope    TEXT COLLATE "C" NOT NULL,
    usd      TEXT COLLATE "C" NOT NULL,
    payments BIGINT NOT NULL,
    PRIMARY KEY (day, scope)
);

CREATE TABLE approvals (
    id                  TEXT COLLATE "C" PRIMARY KEY,
    binding             BYTEA NOT NULL, -- a hash of agent, host, whole path, network, asset, payee and amount
    state               TEXT COLLATE "C" NOT NULL, -- pending, approved, used, denied or allowance
    asked_ms            BIGINT NOT NULL,
    expires_ms          BIGINT NOT NULL,
    agent               TEXT COLLATE "C" NOT NULL,
    host                TEXT COLLATE "C" NOT NULL,
    path                TEXT COLLATE "C" NOT NULL,
    network             TEXT COLLATE "C" NOT NULL,
    asset               TEXT COLLATE "C" NOT NULL,
    pay_to              TEXT COLLATE "C" NOT NULL,
    amount_atomic       TEXT COLLATE "C" NOT NULL,
    amount_usd          TEXT COLLATE "C" NOT NULL,
    code                TEXT COLLATE "C" NOT NULL,
    message             TEXT COLLATE "C" NOT NULL,
    allowance_usd       TEXT COLLATE "C",
    allowance_spent_usd TEXT COLLATE "C"
);

CREATE INDEX approvals_by_binding ON approvals (binding, expires_ms);
CREATE INDEX approvals_by_state ON approvals (state, expires_ms);

CREATE TABLE refusals (
    id          BIGINT PRIMARY KEY,
    at_ms       BIGINT NOT NULL,
    agent       TEXT COLLATE "C" NOT NULL,
    host        TEXT COLLATE "C" NOT NULL,
    path        TEXT COLLATE "C" NOT NULL,
    amount_usd  TEXT COLLATE "C",
    decision    TEXT COLLATE "C" NOT NULL,
    code        TEXT COLLATE "C" NOT NULL,
    message     TEXT COLLATE "C" NOT NULL,
    approval_id TEXT COLLATE "C"
);

-- Holds a row while payments are paused.
CREATE TABLE pause (
    "only"     BIGINT PRIMARY KEY CHECK ("only" = 1),
    since_ms BIGINT NOT NULL
);

-- Payments that were made elsewhere, as their receipts tell them.
CREATE TABLE receipts (
    id             TEXT COLLATE "C" PRIMARY KEY,  -- the transaction, or else a hash of the receipt
    at_ms          BIGINT NOT NULL,
    host           TEXT COLLATE "C" NOT NULL,
    path           TEXT COLLATE "C",
    amount_usd     TEXT COLLATE "C" NOT NULL,
    status         TEXT COLLATE "C" NOT NULL,     -- settled, failed, pending or unknown; all count
    network        TEXT COLLATE "C",
    payer          TEXT COLLATE "C",
    pay_to         TEXT COLLATE "C",
    transaction_id TEXT COLLATE "C"
);
