-- Nodes of schema version 1 keep running on this schema during a rolling upgrade.

-- Lock every table that is altered below, all or none. Locking them one by one would deadlock with those
-- nodes' transactions. An attempt delays requests only briefly, but waits longer for click aggregation.
DO $$ DECLARE previous_timeout text := current_setting('lock_timeout'); BEGIN LOOP
    BEGIN
        SET LOCAL lock_timeout = 800;
        LOCK carom.click_runs, carom.click_batches;
        SET LOCAL lock_timeout = 100;
        LOCK carom.domains, carom.links, carom.flags, carom.history;
        PERFORM set_config('lock_timeout', previous_timeout, true);
        RETURN;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        PERFORM pg_sleep(0.2);
    END;
END LOOP; END $$;

-- The numbers from which block-generated codes are derived: a range for each process start. `next_id`
-- is the id counter when the range was last extended.
CREATE TABLE carom.code_ranges (
    first_number bigint PRIMARY KEY,
    end_number   bigint NOT NULL,
    next_id      bigint NOT NULL
);
CREATE INDEX code_ranges_by_next_id ON carom.code_ranges (next_id);

-- A node of schema version 1 does not log its random codes, which have 8 or more characters, and a key
-- filter without them would cause a false 404. So any transaction that inserts such a key and does not
-- set carom.logs_keys makes every node reload its filter. It runs at commit, since the log is locked last.
CREATE FUNCTION carom.log_unlogged_keys() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('carom.logs_keys', true) IS DISTINCT FROM 'on' THEN
        SET LOCAL carom.logs_keys = on;
        WITH head AS (UPDATE carom.history SET position = position + 1 RETURNING position)
        INSERT INTO carom.changes (position, at, mark, keys)
        SELECT position, extract(epoch FROM clock_timestamp()) * 1000, random() * 4e18, '?unlogged' FROM head;
    END IF;
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER log_unlogged_keys AFTER INSERT ON carom.links INITIALLY DEFERRED FOR EACH ROW
    WHEN (current_setting('carom.logs_keys', true) IS DISTINCT FROM 'on'
          AND octet_length(split_part(NEW.key, '@', 1)) > 7)
    EXECUTE FUNCTION carom.log_unlogged_keys();

-- The bodies of events that go to several endpoints, and each endpoint's pending deliveries of them.
-- Nodes of schema version 1 read only webhook_outbox, whose rows always include their body.
CREATE TABLE carom.webhook_events (
    id   text COLLATE "C" PRIMARY KEY,
    body text NOT NULL
);
CREATE TABLE carom.webhook_deliveries (
    endpoint text COLLATE "C" NOT NULL,
    id       text COLLATE "C" NOT NULL,
    attempts bigint NOT NULL,
    due_at   bigint NOT NULL,
    PRIMARY KEY (endpoint, id)
);
CREATE INDEX webhook_deliveries_by_due ON carom.webhook_deliveries (endpoint, due_at, id);

-- A batch's targets and visitors. A node of schema version 1 counts the batch without them.
ALTER TABLE carom.click_batches ADD supplement bytea;
ALTER TABLE carom.click_batches ALTER supplement SET STORAGE EXTERNAL;

-- The secret keys of visitor hashes, for today and tomorrow. Days are UTC days since 1970.
CREATE TABLE carom.visitor_keys (day bigint PRIMARY KEY, secret bytea NOT NULL);

-- The value of `shipped` that pruning last saw, and when it first saw that value.
ALTER TABLE carom.click_runs ADD observed_sequence bigint, ADD observed_at bigint;

-- All batches of the pruned rows of click_runs were uploaded by the maximum of `pruned_until`.
CREATE TABLE carom.click_horizon (pruned_until bigint PRIMARY KEY);

-- Click batches that were not counted. Only an operator deletes them.
CREATE TABLE carom.click_quarantine (
    data           bytea  NOT NULL,
    reason         text   NOT NULL,
    quarantined_at bigint NOT NULL
);

-- The immutable versions of each domain's redirect map, and their packed rules in chunks.
CREATE TABLE carom.map_versions (
    host       text   NOT NULL,
    number     bigint NOT NULL,
    id         bigint NOT NULL,
    format     text   NOT NULL,
    rule_count bigint NOT NULL,
    applied_at bigint NOT NULL,
    -- The version that was active when this one was applied.
    previous_id bigint,
    PRIMARY KEY (host, number)
);
CREATE TABLE carom.map_chunks (
    map_id      bigint NOT NULL,
    chunk_index bigint NOT NULL,
    data        bytea  NOT NULL,
    PRIMARY KEY (map_id, chunk_index)
);
-- The data is already compressed.
ALTER TABLE carom.map_chunks ALTER data SET STORAGE EXTERNAL;
-- The id of the active version, and the owners that may add links, one per line (null: every owner).
ALTER TABLE carom.domains ADD COLUMN map_id bigint, ADD COLUMN owners text;

-- The start time, in microseconds, of the latest server on which the epoch is known to be valid.
-- Writers lock this table last, and readers before the links.
ALTER TABLE carom.history ADD verified_server_start bigint NOT NULL
    DEFAULT (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint;

-- The hits of map rules, in pages by source id.
CREATE TABLE carom.rule_hit_pages (
    id   bigint PRIMARY KEY,
    host text  NOT NULL,
    data bytea NOT NULL
);
-- Source ids are hashes, which do not compress.
ALTER TABLE carom.rule_hit_pages ALTER data SET STORAGE EXTERNAL;
-- Each domain's oldest map version at the time that its hits were last pruned.
CREATE TABLE carom.rule_hit_prunings (map_id bigint PRIMARY KEY);
-- Each domain's unknown paths. The default domain's host is empty.
CREATE TABLE carom.miss_reports (
    host text  PRIMARY KEY,
    data bytea NOT NULL
);
-- The last batch of hits and misses that each process has committed.
CREATE TABLE carom.statistics_writers (
    id            bigint PRIMARY KEY,
    last_sequence bigint NOT NULL,
    written_at    bigint NOT NULL
);

-- Each domain's robots.txt, favicon.ico and .well-known/*. digest covers content_type and content.
CREATE TABLE carom.domain_files (
    host         text   NOT NULL,
    path         text   NOT NULL,
    content_type text   NOT NULL,
    size_bytes   bigint NOT NULL,
    digest       text   NOT NULL,
    updated_at   bigint NOT NULL,
    content      bytea  NOT NULL,
    PRIMARY KEY (host, path)
);

-- The account at each ACME directory. credentials is JSON, and includes its private key.
CREATE TABLE carom.acme_accounts (
    directory      text COLLATE "C" PRIMARY KEY,
    credentials    text,
    email          text   NOT NULL DEFAULT '',
    bucket_full_at bigint NOT NULL DEFAULT 0
);
-- The schedule of each host's orders. directory is that of the latest claim.
CREATE TABLE carom.acme_orders (
    host              text COLLATE "C" PRIMARY KEY,
    next_order_at     bigint NOT NULL,
    directory         text   NOT NULL DEFAULT '',
    claim_id          bigint NOT NULL DEFAULT 0,
    claimed_at        bigint NOT NULL DEFAULT 0,
    claimed_until     bigint NOT NULL DEFAULT 0,
    failure_count     bigint NOT NULL DEFAULT 0,
    prefers_tls_alpn  bigint NOT NULL DEFAULT 0,
    last_error        text,
    order_url         text,
    order_key         text,
    key_authorization text
);
-- chain and private_key are PEM.
CREATE TABLE carom.certificates (
    host        text COLLATE "C" PRIMARY KEY,
    issued_at   bigint NOT NULL,
    expires_at  bigint NOT NULL,
    chain       text   NOT NULL,
    private_key text   NOT NULL
);
-- Decompressing every chain would slow down a node's start.
ALTER TABLE carom.certificates ALTER chain SET STORAGE EXTERNAL;

-- Who changed what. An entry that is not listed appears only in its link's history. Without the admin
-- role, only `owner` may read an entry.
CREATE TABLE carom.audit_log (
    is_listed  bigint NOT NULL,
    at         bigint NOT NULL,
    id         bigint NOT NULL,
    actor      text NOT NULL,
    action     text NOT NULL,
    subject    text NOT NULL,
    owner      text COLLATE "C",
    link       bigint,
    revision   bigint,
    old_values text,
    new_values text,
    link_count bigint,
    PRIMARY KEY (is_listed, at, id)
);
CREATE INDEX audit_log_by_owner ON carom.audit_log (owner, at, id) WHERE is_listed = 1;
CREATE INDEX audit_log_by_link ON carom.audit_log (link, revision) WHERE link IS NOT NULL;

-- The rows that deleted links had, while they can be restored. `updated_at` is the time of deletion.
CREATE TABLE carom.deleted_links (
    id             bigint PRIMARY KEY,
    state          bigint NOT NULL,
    created_at     bigint NOT NULL,
    expires_at     bigint,
    spent          bigint,
    key            text COLLATE "C" NOT NULL,
    folded_key     text,
    owner          text COLLATE "C" NOT NULL,
    url            text NOT NULL,
    digest         bytea,
    title          text,
    tags           text,
    options        text,
    expired_url    text,
    creator        text,
    revision       bigint,
    updated_at     bigint NOT NULL,
    host           text,
    forwarding_key text
);
CREATE INDEX deleted_links_by_key ON carom.deleted_links (key);
CREATE INDEX deleted_links_by_time ON carom.deleted_links (updated_at, id);
CREATE INDEX deleted_links_by_owner ON carom.deleted_links (owner, updated_at, id);

-- Not in `options`, where a node of schema version 1 would reject it.
ALTER TABLE carom.links ADD expired_url text;
-- Who created a link, the number of its changes, and the time of the last one.
ALTER TABLE carom.links ADD creator text, ADD revision bigint, ADD updated_at bigint;
-- The targets that a report is about, one per line.
ALTER TABLE carom.flags ADD urls text;

-- The identity provider's groups whose members have a role for an owner's links.
CREATE TABLE carom.team_groups (
    name  text COLLATE "C" PRIMARY KEY,
    owner text COLLATE "C" NOT NULL,
    role  bigint NOT NULL
);
-- The owners that were created as teams. A row outlives the team's groups, as its links do.
CREATE TABLE carom.team_owners (name text PRIMARY KEY);
-- The sessions opened through OpenID Connect. `group_names` has one name per line.
CREATE TABLE carom.user_sessions (
    digest      bytea PRIMARY KEY,
    issuer      text NOT NULL,
    subject     text NOT NULL,
    name        text NOT NULL,
    group_names text NOT NULL,
    team        text NOT NULL,
    expires_at  bigint NOT NULL
);
