-- The nonce of these payments is the transaction hash, which an MPP client presents after it has pushed a transfer.
CREATE INDEX payments_by_tempo_hash ON payments (nonce)
WHERE method IN ('tempo/transaction', 'tempo/split', 'tempo/hash');

CREATE INDEX payments_by_session ON payments (agent, host, pay_to, asset, id) WHERE scheme = 'session';
