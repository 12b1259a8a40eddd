-- A row for each payment that is of another day than the one before it. A search by time reads only its own days, and
-- a payment pays for no index. A day has several rows if a clock was set back.
CREATE TABLE day_starts (
    payment BIGINT PRIMARY KEY,
    day     BIGINT NOT NULL          -- whole days since 1970, in UTC
);

INSERT INTO day_starts (payment, day)
SELECT id, own FROM (
    SELECT id, at_ms / 86400000 AS own, lag(at_ms / 86400000) OVER (ORDER BY id) AS previous FROM payments
) AS dated WHERE previous IS NULL OR own <> previous;
