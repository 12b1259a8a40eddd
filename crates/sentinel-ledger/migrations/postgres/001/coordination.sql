-- What a ledger in PostgreSQL has besides the tables of format 1.

-- One row. A writer locks this table before it reads anything.
CREATE TABLE sentinel_ledger (format BIGINT NOT NULL);
INSERT INTO sentinel_ledger VALUES (0);

-- The proxies that have connected. Each holds a shared advisory lock on its key for as long as it stays.
CREATE TABLE carriers (name TEXT PRIMARY KEY, key BIGINT NOT NULL);

-- SQLite keeps the order of insertion by itself, under this name.
ALTER TABLE mandates ADD rowid BIGINT GENERATED ALWAYS AS IDENTITY;
ALTER TABLE receipts ADD rowid BIGINT GENERATED ALWAYS AS IDENTITY;
