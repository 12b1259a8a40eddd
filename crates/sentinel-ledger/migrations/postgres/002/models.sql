-- What calls to models came to. No single call is kept. The sums that budgets read are in `totals`.
CREATE TABLE model_totals (
    day                TEXT COLLATE "C" NOT NULL,
    agent              TEXT COLLATE "C" NOT NULL,
    project            TEXT COLLATE "C" NOT NULL,    -- '' outside `run` and `chat`
    command            TEXT COLLATE "C" NOT NULL,    -- likewise
    model              TEXT COLLATE "C" NOT NULL,
    usd                TEXT COLLATE "C" NOT NULL,    -- of the calls that have a price
    calls              BIGINT NOT NULL,
    unpriced_calls     BIGINT NOT NULL,
    estimated_calls    BIGINT NOT NULL,
    input_tokens       BIGINT NOT NULL, -- neither read from a cache nor written to one
    output_tokens      BIGINT NOT NULL,
    cache_read_tokens  BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    PRIMARY KEY (day, agent, project, command, model)
);

-- Names the sum for its agent, command and project that a payment is part of, or is '' outside `run`.
ALTER TABLE payments ADD COLUMN job TEXT COLLATE "C" NOT NULL DEFAULT '';
