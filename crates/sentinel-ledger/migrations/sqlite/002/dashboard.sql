
-- A payment that goes from pending to delivered never enters it, so it costs the paid path no write.
CREATE INDEX payments_undelivered ON payments (id, at_ms, amount_usd) WHERE delivery = 'undelivered' AND state <> 'released';
