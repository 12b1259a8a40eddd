-- What each host's RouteScore rests on, as sums that fade. No decision reads the history.
CREATE TABLE evidence (
    host  TEXT COLLATE "C" PRIMARY KEY,
    at_ms BIGINT NOT NULL,           -- the moment up to which the sums have faded
    sums  BYTEA NOT NULL               -- mainnet, testnet and minor; each is six little-endian doubles
);

-- Requests that went alike in one minute.
CREATE TABLE telemetry (
    id             BIGINT PRIMARY KEY,
    at_ms          BIGINT NOT NULL,  -- the start of the minute
    host           TEXT COLLATE "C" NOT NULL,
    method         TEXT COLLATE "C" NOT NULL,
    path           TEXT COLLATE "C" NOT NULL,     -- '' unless the endpoint asked for a payment or was sent one
    paid           BIGINT NOT NULL,
    outcome        TEXT COLLATE "C" NOT NULL,     -- a status, or the code of a failure
    requests       BIGINT NOT NULL,
    latency_us     BIGINT NOT NULL,  -- in all
    max_latency_us BIGINT NOT NULL
);

CREATE UNIQUE INDEX telemetry_by_minute ON telemetry (at_ms, host, method, path, paid, outcome);
