-- A hash of agent, host, whole path, network, asset, payee, amount and this row's own message. It restricts an
-- approval to its whole path where the binding does not. approval_migration.rs fills it for older rows that need it.
ALTER TABLE approvals ADD COLUMN request_digest BYTEA;
