
-- The services that the owner imported. The seeds are compiled in.
CREATE TABLE services (
    url          TEXT PRIMARY KEY,
    host         TEXT NOT NULL,
    name         TEXT NOT NULL,
    category     TEXT NOT NULL,
    price_micros INTEGER,             -- millionths of a dollar
    network      TEXT,
    mime_type    TEXT,
    description  TEXT
) STRICT, WITHOUT ROWID;

CREATE INDEX services_by_host ON services (host, category);
CREATE INDEX services_by_category ON services (category, host, price_micros) WHERE price_micros IS NOT NULL;

-- What a Bazaar lists, in the same columns. Anyone can list anything, so no decision reads this table.
CREATE TABLE bazaar (
    url          TEXT PRIMARY KEY,
    host         TEXT NOT NULL,
    name         TEXT NOT NULL,
    category     TEXT NOT NULL,
    price_micros INTEGER,
    network      TEXT,
    mime_type    TEXT,
    description  TEXT
) STRICT;

CREATE INDEX bazaar_by_host ON bazaar (host);

-- The latest directory that was imported from each signer.
CREATE TABLE directories (
    signer BLOB PRIMARY KEY,
    issued TEXT NOT NULL,             -- a UTC date
    serial INTEGER NOT NULL,
    digest BLOB NOT NULL
) STRICT, WITHOUT ROWID;

-- What those directories say of each host on mainnet.
CREATE TABLE priors (
    host       TEXT NOT NULL,
    signer     BLOB NOT NULL,
    issued_ms  INTEGER NOT NULL,
    score      INTEGER NOT NULL,
    confidence INTEGER NOT NULL,      -- in percent
    PRIMARY KEY (host, signer)
) STRICT, WITHOUT ROWID;

-- How many directories have been built here each day. That orders them without telling the time.
CREATE TABLE directory_builds (
    day    TEXT PRIMARY KEY,
    serial INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
