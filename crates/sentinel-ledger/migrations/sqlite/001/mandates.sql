-- Mandates whose signatures have been checked. What each has spent is in totals.
CREATE TABLE mandates (
    id        TEXT NOT NULL,          -- the EIP-712 digest
    signer    TEXT NOT NULL,
    agent     TEXT NOT NULL,
    expiry_ms INTEGER NOT NULL,
    message   TEXT NOT NULL,          -- JSON
    PRIMARY KEY (id, signer)
) STRICT;

CREATE INDEX mandates_by_agent ON mandates (agent, expiry_ms);

-- Apart from mandates, since one can be revoked before it has been seen.
CREATE TABLE revocations (
    id    TEXT PRIMARY KEY,
    at_ms INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
