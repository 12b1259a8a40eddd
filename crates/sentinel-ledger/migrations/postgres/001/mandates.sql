-- Mandates whose signatures have been checked. What each has spent is in totals.
CREATE TABLE mandates (
    id        TEXT COLLATE "C" NOT NULL,          -- the EIP-712 digest
    signer    TEXT COLLATE "C" NOT NULL,
    agent     TEXT COLLATE "C" NOT NULL,
    expiry_ms BIGINT NOT NULL,
    message   TEXT COLLATE "C" NOT NULL,          -- JSON
    PRIMARY KEY (id, signer)
);

CREATE INDEX mandates_by_agent ON mandates (agent, expiry_ms);

-- Apart from mandates, since one can be revoked before it has been seen.
CREATE TABLE revocations (
    id    TEXT COLLATE "C" PRIMARY KEY,
    at_ms BIGINT NOT NULL
);
