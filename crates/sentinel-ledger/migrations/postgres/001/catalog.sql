-- The services that the owner imported. The seeds are compiled in.
CREATE TABLE services (
    url          TEXT COLLATE "C" PRIMARY KEY,
    host         TEXT COLLATE "C" NOT NULL,
    name         TEXT COLLATE "C" NOT NULL,
    category     TEXT COLLATE "C" NOT NULL,
    price_micros BIGINT,             -- millionths of a dollar
    network      TEXT COLLATE "C",
    mime_type    TEXT COLLATE "C",
    description  TEXT COLLATE "C"
);

CREATE INDEX services_by_host ON services (host, category);
CREATE INDEX services_by_category ON services (category, host, price_micros) WHERE price_micros IS NOT NULL;

-- What a Bazaar lists, in the same columns. Anyone can list anything, so no decision reads this table.
CREATE TABLE bazaar (
    url          TEXT COLLATE "C" PRIMARY KEY,
    host         TEXT COLLATE "C" NOT NULL,
    name         TEXT COLLATE "C" NOT NULL,
    category     TEXT COLLATE "C" NOT NULL,
    price_micros BIGINT,
    network      TEXT COLLATE "C",
    mime_type    TEXT COLLATE "C",
    description  TEXT COLLATE "C"
);

CREATE INDEX bazaar_by_host ON bazaar (host);

-- The latest directory that was imported from each signer.
CREATE TABLE directories (
    signer BYTEA PRIMARY KEY,
    issued TEXT COLLATE "C" NOT NULL,             -- a UTC date
    serial BIGINT NOT NULL,
    digest BYTEA NOT NULL
);

-- What those directories say of each host on mainnet.
CREATE TABLE priors (
    host       TEXT COLLATE "C" NOT NULL,
    signer     BYTEA NOT NULL,
    issued_ms  BIGINT NOT NULL,
    score      BIGINT NOT NULL,
    confidence BIGINT NOT NULL,      -- in percent
    PRIMARY KEY (host, signer)
);

-- How many directories have been built here each day. That orders them without telling the time.
CREATE TABLE directory_builds (
    day    TEXT COLLATE "C" PRIMARY KEY,
    serial BIGINT NOT NULL
);
