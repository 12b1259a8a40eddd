-- What each host's RouteScore rests on, as sums that fade. No decision reads the history.
CREATE TABLE evidence (
    host  TEXT PRIMARY KEY,
    at_ms INTEGER NOT NULL,           -- the moment up to which the sums have faded
    sums  BLOB NOT NULL               -- mainnet, testnet and minor; each is six little-endian doubles
) STRICT, WITHOUT ROWID;

-- Requests that went alike in one minute.
CREATE TABLE telemetry (
    id             INTEGER PRIMARY KEY,
    at_ms          INTEGER NOT NULL,  -- the start of the minute
    host           TEXT NOT NULL,
    method         TEXT NOT NULL,
    path           TEXT NOT NULL,     -- '' unless the endpoint asked for a payment or was sent one
    paid           INTEGER NOT NULL,
    outcome        TEXT NOT NULL,     -- a status, or the code of a failure
    requests       INTEGER NOT NULL,
    latency_us     INTEGER NOT NULL,  -- in all
    max_latency_us INTEGER NOT NULL
) STRICT;

CREATE UNIQUE INDEX telemetry_by_minute ON telemetry (at_ms, host, method, path, paid, outcome);
