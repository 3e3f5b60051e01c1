-- See ../postgres/0002.sql for what each table contains.

CREATE TABLE carom.code_ranges (
    first_number INTEGER PRIMARY KEY,
    end_number   INTEGER NOT NULL,
    next_id      INTEGER NOT NULL
) STRICT;
CREATE INDEX carom.code_ranges_by_next_id ON code_ranges (next_id);

DROP INDEX carom.links_nested;
ALTER TABLE carom.links ADD expired_url TEXT;

CREATE TABLE carom.webhook_events (
    id   TEXT PRIMARY KEY,
    body TEXT NOT NULL
) STRICT;
CREATE TABLE carom.webhook_deliveries (
    endpoint TEXT NOT NULL,
    id       TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    due_at   INTEGER NOT NULL,
    PRIMARY KEY (endpoint, id)
) STRICT, WITHOUT ROWID;
CREATE INDEX carom.webhook_deliveries_by_due ON webhook_deliveries (endpoint, due_at, id);

ALTER TABLE carom.click_batches ADD supplement BLOB;

CREATE TABLE carom.visitor_keys (day INTEGER PRIMARY KEY, secret BLOB NOT NULL) STRICT;

ALTER TABLE carom.click_runs ADD observed_sequence INTEGER;
ALTER TABLE carom.click_runs ADD observed_at INTEGER;

CREATE TABLE carom.click_horizon (pruned_until INTEGER PRIMARY KEY) STRICT;

CREATE TABLE carom.click_quarantine (
    data           BLOB NOT NULL,
    reason         TEXT NOT NULL,
    quarantined_at INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.map_versions (
    host       TEXT    NOT NULL,
    number     INTEGER NOT NULL,
    id         INTEGER NOT NULL,
    format     TEXT    NOT NULL,
    rule_count INTEGER NOT NULL,
    applied_at INTEGER NOT NULL,
    previous_id INTEGER,
    PRIMARY KEY (host, number)
) STRICT;
CREATE TABLE carom.map_chunks (
    map_id      INTEGER NOT NULL,
    chunk_index INTEGER NOT NULL,
    data        BLOB    NOT NULL,
    PRIMARY KEY (map_id, chunk_index)
) STRICT;
ALTER TABLE carom.domains ADD COLUMN map_id INTEGER;
ALTER TABLE carom.domains ADD COLUMN owners TEXT;

-- Always 0: no cache outlives a node on SQLite.
ALTER TABLE carom.history ADD verified_server_start INTEGER NOT NULL DEFAULT 0;

CREATE TABLE carom.rule_hit_pages (
    id   INTEGER PRIMARY KEY,
    host TEXT NOT NULL,
    data BLOB NOT NULL
) STRICT;
CREATE TABLE carom.rule_hit_prunings (map_id INTEGER PRIMARY KEY) STRICT;
CREATE TABLE carom.miss_reports (
    host TEXT NOT NULL PRIMARY KEY,
    data BLOB NOT NULL
) STRICT;
CREATE TABLE carom.statistics_writers (
    id            INTEGER PRIMARY KEY,
    last_sequence INTEGER NOT NULL,
    written_at    INTEGER NOT NULL
) STRICT;

CREATE TABLE carom.domain_files (
    host         TEXT    NOT NULL,
    path         TEXT    NOT NULL,
    content_type TEXT    NOT NULL,
    size_bytes   INTEGER NOT NULL,
    digest       TEXT    NOT NULL,
    updated_at   INTEGER NOT NULL,
    content      BLOB    NOT NULL,
    PRIMARY KEY (host, path)
) STRICT;

CREATE TABLE carom.acme_accounts (
    directory      TEXT    NOT NULL PRIMARY KEY,
    credentials    TEXT,
    email          TEXT    NOT NULL DEFAULT '',
    bucket_full_at INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE TABLE carom.acme_orders (
    host              TEXT    NOT NULL PRIMARY KEY,
    next_order_at     INTEGER NOT NULL,
    directory         TEXT    NOT NULL DEFAULT '',
    claim_id          INTEGER NOT NULL DEFAULT 0,
    claimed_at        INTEGER NOT NULL DEFAULT 0,
    claimed_until     INTEGER NOT NULL DEFAULT 0,
    failure_count     INTEGER NOT NULL DEFAULT 0,
    prefers_tls_alpn  INTEGER NOT NULL DEFAULT 0,
    last_error        TEXT,
    order_url         TEXT,
    order_key         TEXT,
    key_authorization TEXT
) STRICT;
CREATE TABLE carom.certificates (
    host        TEXT    NOT NULL PRIMARY KEY,
    issued_at   INTEGER NOT NULL,
    expires_at  INTEGER NOT NULL,
    chain       TEXT    NOT NULL,
    private_key TEXT    NOT NULL
) STRICT;

CREATE TABLE carom.audit_log (
    is_listed  INTEGER NOT NULL,
    at         INTEGER NOT NULL,
    id         INTEGER NOT NULL,
    actor      TEXT NOT NULL,
    action     TEXT NOT NULL,
    subject    TEXT NOT NULL,
    owner      TEXT,
    link       INTEGER,
    revision   INTEGER,
    old_values TEXT,
    new_values TEXT,
    link_count INTEGER,
    PRIMARY KEY (is_listed, at, id)
) STRICT;
CREATE INDEX carom.audit_log_by_owner ON audit_log (owner, at, id) WHERE is_listed = 1;
CREATE INDEX carom.audit_log_by_link ON audit_log (link, revision) WHERE link IS NOT NULL;

CREATE TABLE carom.deleted_links (
    id             INTEGER PRIMARY KEY,
    state          INTEGER NOT NULL,
    created_at     INTEGER NOT NULL,
    expires_at     INTEGER,
    spent          INTEGER,
    key            TEXT NOT NULL,
    folded_key     TEXT,
    owner          TEXT NOT NULL,
    url            TEXT NOT NULL,
    digest         BLOB,
    title          TEXT,
    tags           TEXT,
    options        TEXT,
    expired_url    TEXT,
    creator        TEXT,
    revision       INTEGER,
    updated_at     INTEGER NOT NULL,
    host           TEXT,
    forwarding_key TEXT
) STRICT;
CREATE INDEX carom.deleted_links_by_key ON deleted_links (key);
CREATE INDEX carom.deleted_links_by_time ON deleted_links (updated_at, id);
CREATE INDEX carom.deleted_links_by_owner ON deleted_links (owner, updated_at, id);

ALTER TABLE carom.links ADD creator TEXT;
ALTER TABLE carom.links ADD revision INTEGER;
ALTER TABLE carom.links ADD updated_at INTEGER;
ALTER TABLE carom.flags ADD urls TEXT;

CREATE TABLE carom.team_groups (
    name  TEXT NOT NULL PRIMARY KEY,
    owner TEXT NOT NULL,
    role  INTEGER NOT NULL
) STRICT;
CREATE TABLE carom.team_owners (name TEXT NOT NULL PRIMARY KEY) STRICT;
CREATE TABLE carom.user_sessions (
    digest      BLOB NOT NULL PRIMARY KEY,
    issuer      TEXT NOT NULL,
    subject     TEXT NOT NULL,
    name        TEXT NOT NULL,
    group_names TEXT NOT NULL,
    team        TEXT NOT NULL,
    expires_at  INTEGER NOT NULL
) STRICT;
