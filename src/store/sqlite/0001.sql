-- Times are milliseconds since 1970. ../postgres/0001.sql says what each table is for.

CREATE TABLE carom.migrations (version INTEGER PRIMARY KEY) STRICT;

CREATE TABLE carom.installation (
    name     INTEGER NOT NULL,
    secret   BLOB    NOT NULL,
    base_url TEXT,
    -- Whether the base URL was given, and not taken from a node's listener.
    is_chosen INTEGER NOT NULL DEFAULT 0,
    codes    INTEGER NOT NULL DEFAULT 0,
    next_id  INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.node_ids (
    node     INTEGER PRIMARY KEY,
    holder   INTEGER,
    beats    INTEGER NOT NULL DEFAULT 0,
    reserved INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE carom.history (
    epoch    INTEGER NOT NULL,
    epoch_at INTEGER NOT NULL,
    lineage  TEXT    NOT NULL,
    position INTEGER NOT NULL,
    pruned   INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.changes (
    position INTEGER PRIMARY KEY,
    at       INTEGER NOT NULL,
    mark     INTEGER NOT NULL,
    keys     TEXT    NOT NULL
) STRICT;

CREATE TABLE carom.plans (
    name               TEXT PRIMARY KEY,
    max_links          INTEGER,
    creates_per_minute INTEGER
) STRICT;

CREATE TABLE carom.owners (
    name  TEXT PRIMARY KEY,
    plan  TEXT,
    links INTEGER NOT NULL DEFAULT 0,
    is_suspended INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE carom.api_keys (
    digest     BLOB PRIMARY KEY,
    owner      TEXT NOT NULL,
    role       INTEGER NOT NULL,
    name       TEXT,
    created_at INTEGER NOT NULL,
    revoked_at INTEGER
) STRICT;

CREATE TABLE carom.sign_ins (
    digest     BLOB PRIMARY KEY,
    key_digest BLOB NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.webhooks (
    id           TEXT PRIMARY KEY,
    url          TEXT NOT NULL,
    secret       BLOB NOT NULL,
    events       TEXT NOT NULL,
    owner        TEXT,
    created_at   INTEGER NOT NULL,
    is_disabled  INTEGER NOT NULL DEFAULT 0,
    courier      INTEGER,
    free_at      INTEGER NOT NULL DEFAULT 0,
    bad_rounds   INTEGER NOT NULL DEFAULT 0,
    delivered_at INTEGER,
    dropped      INTEGER NOT NULL DEFAULT 0,
    failures     TEXT NOT NULL DEFAULT '[]'
) STRICT;

CREATE TABLE carom.webhook_outbox (
    endpoint TEXT NOT NULL,
    id       TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    due_at   INTEGER NOT NULL,
    body     TEXT NOT NULL,
    PRIMARY KEY (endpoint, id)
) STRICT;
CREATE INDEX carom.webhook_outbox_by_due ON webhook_outbox (endpoint, due_at, id);

CREATE TABLE carom.domains (
    host          TEXT PRIMARY KEY,
    is_default    INTEGER NOT NULL,
    root_url      TEXT,
    not_found_url TEXT,
    created_at    INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.links (
    id         INTEGER PRIMARY KEY,
    state      INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    expires_at INTEGER,
    spent      INTEGER,
    key        TEXT NOT NULL UNIQUE,
    folded_key TEXT,
    owner      TEXT NOT NULL,
    url        TEXT NOT NULL,
    digest     BLOB,
    title      TEXT,
    tags       TEXT,
    options    TEXT,
    host       TEXT,
    forwarding_key TEXT
) STRICT;
CREATE INDEX carom.links_by_forwarding_key ON links (forwarding_key) WHERE forwarding_key IS NOT NULL;
CREATE INDEX carom.links_nested ON links (id, key) WHERE key LIKE '%/%';
CREATE UNIQUE INDEX carom.links_by_folded_key ON links (folded_key) WHERE folded_key IS NOT NULL;
CREATE UNIQUE INDEX carom.links_by_digest ON links (digest) WHERE digest IS NOT NULL;
CREATE INDEX carom.links_by_age ON links (created_at, id, key) WHERE state <> 2;
CREATE INDEX carom.links_by_owner ON links (owner, created_at, id, key) WHERE state <> 2;
CREATE INDEX carom.links_by_host ON links (host, created_at, id, owner) WHERE host IS NOT NULL;
CREATE INDEX carom.links_ending ON links (created_at, id, owner, state, expires_at)
    WHERE state = 1 OR (state = 0 AND expires_at IS NOT NULL);

CREATE TABLE carom.idempotency_keys (
    digest  BLOB PRIMARY KEY,
    request BLOB NOT NULL,
    at      INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.link_tags (
    tag  TEXT    NOT NULL,
    link INTEGER NOT NULL,
    link_at    INTEGER NOT NULL,
    link_owner TEXT    NOT NULL,
    PRIMARY KEY (tag, link)
) STRICT, WITHOUT ROWID;
CREATE INDEX carom.link_tags_by_age ON link_tags (tag, link_at, link, link_owner);

CREATE TABLE carom.click_runs (
    run     INTEGER PRIMARY KEY,
    shipped INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.click_batches (
    id   INTEGER PRIMARY KEY AUTOINCREMENT,
    data BLOB NOT NULL
) STRICT;

CREATE TABLE carom.click_pages (
    page INTEGER PRIMARY KEY,
    data BLOB NOT NULL
) STRICT;

CREATE TABLE carom.click_history (
    shelf       INTEGER NOT NULL,
    subject     INTEGER NOT NULL,
    level       INTEGER NOT NULL,
    id          INTEGER NOT NULL,
    first_slot  INTEGER NOT NULL,
    last_slot   INTEGER NOT NULL,
    clicks      INTEGER NOT NULL,
    detail_from INTEGER,
    data        BLOB    NOT NULL,
    PRIMARY KEY (shelf, subject, level, id)
) STRICT;
CREATE INDEX carom.click_history_by_subject ON click_history (subject, last_slot, first_slot, clicks)
    WHERE subject >= 0;
CREATE INDEX carom.click_history_by_detail ON click_history (detail_from)
    WHERE detail_from IS NOT NULL;

CREATE TABLE carom.click_moves (
    link INTEGER NOT NULL,
    mark INTEGER NOT NULL,
    PRIMARY KEY (link, mark)
) STRICT, WITHOUT ROWID;

CREATE TABLE carom.blocked_domains (
    host       TEXT PRIMARY KEY,
    note       TEXT,
    created_at INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.flags (
    link   INTEGER NOT NULL,
    kind   INTEGER NOT NULL,
    number INTEGER NOT NULL,
    reason TEXT    NOT NULL,
    at     INTEGER NOT NULL,
    PRIMARY KEY (link, kind, number)
) STRICT;
CREATE INDEX carom.flags_by_kind ON flags (kind, link);

CREATE TABLE carom.failures (
    link  INTEGER PRIMARY KEY,
    count INTEGER NOT NULL,
    since INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.sweeps (
    job           BLOB PRIMARY KEY,
    kind          INTEGER NOT NULL,
    lists         TEXT    NOT NULL,
    is_wanted     INTEGER NOT NULL DEFAULT 0,
    holder        INTEGER,
    held_until    INTEGER NOT NULL DEFAULT 0,
    after_id      INTEGER,
    lists_changed INTEGER NOT NULL DEFAULT 0,
    started_at    INTEGER,
    finished_at   INTEGER,
    checked       INTEGER NOT NULL DEFAULT 0,
    flagged       INTEGER NOT NULL DEFAULT 0,
    cleared       INTEGER NOT NULL DEFAULT 0
) STRICT;
