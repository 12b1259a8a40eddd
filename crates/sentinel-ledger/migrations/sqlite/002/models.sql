-- What calls to models came to. No single call is kept. The sums that budgets read are in `totals`.
CREATE TABLE model_totals (
    day                TEXT NOT NULL,
    agent              TEXT NOT NULL,
    project            TEXT NOT NULL,    -- '' outside `run` and `chat`
    command            TEXT NOT NULL,    -- likewise
    model              TEXT NOT NULL,
    usd                TEXT NOT NULL,    -- of the calls that have a price
    calls              INTEGER NOT NULL,
    unpriced_calls     INTEGER NOT NULL,
    estimated_calls    INTEGER NOT NULL,
    input_tokens       INTEGER NOT NULL, -- neither read from a cache nor written to one
    output_tokens      INTEGER NOT NULL,
    cache_read_tokens  INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    PRIMARY KEY (day, agent, project, command, model)
) STRICT, WITHOUT ROWID;

-- Names the sum for its agent, command and project that a payment is part of, or is '' outside `run`.
ALTER TABLE payments ADD COLUMN job TEXT NOT NULL DEFAULT '';
