-- Times are milliseconds since 1970.

-- Not IF NOT EXISTS: that needs the right to create schemas even where an administrator has made it.
DO $$ BEGIN
    IF to_regnamespace('carom') IS NULL THEN CREATE SCHEMA carom; END IF;
END $$;

CREATE TABLE carom.migrations (version bigint PRIMARY KEY);

-- One row. The secret keys the permutation behind the codes.
CREATE TABLE carom.installation (
    name     bigint NOT NULL,
    secret   bytea  NOT NULL,
    base_url text,
    -- Whether the base URL was given, and not taken from a node's listener.
    is_chosen bigint NOT NULL DEFAULT 0,
    -- The code strategy of the node that started last, which commands follow.
    codes    bigint NOT NULL DEFAULT 0,
    next_id  bigint NOT NULL
);

-- Snowflake node ids. The holder counts up `beats` while it lives. No code has been made from
-- `reserved` (milliseconds and sequence number) or anything after it.
CREATE TABLE carom.node_ids (
    node     bigint PRIMARY KEY,
    holder   bigint,
    beats    bigint NOT NULL DEFAULT 0,
    reserved bigint NOT NULL DEFAULT 0
);

-- One row: the epoch, and the last and the last pruned position of the change log.
CREATE TABLE carom.history (
    epoch    bigint NOT NULL,
    epoch_at bigint NOT NULL,
    lineage  text   NOT NULL,
    position bigint NOT NULL,
    pruned   bigint NOT NULL
);

-- The change log: the keys that each position changed.
CREATE TABLE carom.changes (
    position bigint PRIMARY KEY,
    at       bigint NOT NULL,
    mark     bigint NOT NULL,
    keys     text   NOT NULL
);

CREATE TABLE carom.plans (
    name               text PRIMARY KEY,
    max_links          bigint,
    creates_per_minute bigint
);

CREATE TABLE carom.owners (
    name  text PRIMARY KEY,
    plan  text,
    links bigint NOT NULL DEFAULT 0,
    is_suspended bigint NOT NULL DEFAULT 0
);

CREATE TABLE carom.api_keys (
    digest     bytea PRIMARY KEY,
    owner      text NOT NULL,
    role       bigint NOT NULL,
    name       text,
    created_at bigint NOT NULL,
    -- A revoked key stays, so that an installation without keys is never taken for a new one.
    revoked_at bigint
);

-- The browsers that are signed in to the dashboard, each by the digest of its cookie and of its key.
CREATE TABLE carom.sign_ins (
    digest     bytea PRIMARY KEY,
    key_digest bytea NOT NULL,
    expires_at bigint NOT NULL
);

-- The endpoints that events are sent to, and how each is doing.
CREATE TABLE carom.webhooks (
    id           text PRIMARY KEY,
    url          text NOT NULL,
    secret       bytea NOT NULL,
    events       text NOT NULL,
    owner        text,
    created_at   bigint NOT NULL,
    is_disabled  bigint NOT NULL DEFAULT 0,
    -- The node run that is delivering, if any. No other starts before free_at, which is the end
    -- of that run's lease, or of a pause.
    courier      bigint,
    free_at      bigint NOT NULL DEFAULT 0,
    -- Rounds in a row in which nothing was delivered.
    bad_rounds   bigint NOT NULL DEFAULT 0,
    delivered_at bigint,
    dropped      bigint NOT NULL DEFAULT 0,
    -- The latest ones, as JSON.
    failures     text NOT NULL DEFAULT '[]'
);

-- Messages that their endpoint has not accepted yet. No foreign key: a node that has not heard of
-- an endpoint's removal must still be able to create links.
CREATE TABLE carom.webhook_outbox (
    endpoint text COLLATE "C" NOT NULL,
    id       text COLLATE "C" NOT NULL,
    attempts bigint NOT NULL,
    due_at   bigint NOT NULL,
    body     text NOT NULL,
    PRIMARY KEY (endpoint, id)
);
CREATE INDEX webhook_outbox_by_due ON carom.webhook_outbox (endpoint, due_at, id);

CREATE TABLE carom.domains (
    host          text PRIMARY KEY,
    is_default    bigint NOT NULL,
    root_url      text,
    not_found_url text,
    created_at    bigint NOT NULL
);

-- A deleted link keeps its row, so that its code goes to nobody else.
CREATE TABLE carom.links (
    id         bigint PRIMARY KEY,
    state      bigint NOT NULL DEFAULT 0,
    created_at bigint NOT NULL,
    expires_at bigint,
    spent      bigint,
    key        text COLLATE "C" NOT NULL UNIQUE,
    folded_key text COLLATE "C",
    owner      text COLLATE "C" NOT NULL,
    url        text NOT NULL,
    digest     bytea,
    title      text,
    tags       text,
    options    text,
    -- Of the target, where it has one.
    host       text COLLATE "C",
    -- The folded key of a link that forwards paths, whether or not it ignores case.
    forwarding_key text COLLATE "C"
);
CREATE INDEX links_by_forwarding_key ON carom.links (forwarding_key) WHERE forwarding_key IS NOT NULL;
-- Every node reads these at its start.
CREATE INDEX links_nested ON carom.links (id, key) WHERE key LIKE '%/%';
CREATE UNIQUE INDEX links_by_folded_key ON carom.links (folded_key) WHERE folded_key IS NOT NULL;
CREATE UNIQUE INDEX links_by_digest ON carom.links (digest) WHERE digest IS NOT NULL;
-- For lists, newest first. A new link goes to the end of its range in each, which is cheap. State 2 is deleted.
CREATE INDEX links_by_age ON carom.links (created_at, id, key) WHERE state <> 2;
CREATE INDEX links_by_owner ON carom.links (owner, created_at, id, key) WHERE state <> 2;
CREATE INDEX links_by_host ON carom.links (host, created_at, id, owner) WHERE host IS NOT NULL;
-- Those that are disabled or have an expiry. A plain link is not in it.
CREATE INDEX links_ending ON carom.links (created_at, id, owner, state, expires_at)
    WHERE state = 1 OR (state = 0 AND expires_at IS NOT NULL);

CREATE TABLE carom.idempotency_keys (
    digest  bytea PRIMARY KEY,
    request bytea NOT NULL,
    at      bigint NOT NULL
);

CREATE TABLE carom.link_tags (
    tag  text COLLATE "C" NOT NULL,
    link bigint NOT NULL,
    -- The link's created_at and owner, so that a list by tag reads only the links that it gives.
    link_at    bigint NOT NULL,
    link_owner text COLLATE "C" NOT NULL,
    PRIMARY KEY (tag, link)
);
CREATE INDEX link_tags_by_age ON carom.link_tags (tag, link_at, link, link_owner);

-- The last batch that each run of a node has shipped, so that none counts twice.
CREATE TABLE carom.click_runs (
    run     bigint PRIMARY KEY,
    shipped bigint NOT NULL
);

-- Clicks that wait to be folded.
CREATE TABLE carom.click_batches (
    id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    data bytea NOT NULL
);
-- Batches are packed already, and live for seconds.
ALTER TABLE carom.click_batches ALTER data SET STORAGE EXTERNAL;

-- Totals, packed many links to a row.
-- Room for a row's next version beside it, so that a fold touches no index.
CREATE TABLE carom.click_pages (
    page bigint PRIMARY KEY,
    data bytea NOT NULL
) WITH (fillfactor = 45);

-- Clicks over time, as packed runs that are written once and later merged. A run belongs to one
-- subject (a link, or a rollup of many), or with the subject -1 to all the subjects of its shelf.
-- Slots are quarter hours since 1970.
CREATE TABLE carom.click_history (
    shelf       bigint NOT NULL,
    subject     bigint NOT NULL,
    level       bigint NOT NULL,
    id          bigint NOT NULL,
    first_slot  bigint NOT NULL,
    last_slot   bigint NOT NULL,
    clicks      bigint NOT NULL,
    -- The first slot that still says something about visitors.
    detail_from bigint,
    data        bytea  NOT NULL,
    PRIMARY KEY (shelf, subject, level, id)
) WITH (toast_tuple_target = 8160);
ALTER TABLE carom.click_history ALTER data SET STORAGE EXTERNAL;
CREATE INDEX click_history_by_subject ON carom.click_history (subject, last_slot, first_slot, clicks)
    WHERE subject >= 0;
CREATE INDEX click_history_by_detail ON carom.click_history (detail_from)
    WHERE detail_from IS NOT NULL;

-- Links that were retagged or deleted, and whose clicks have yet to follow them.
CREATE TABLE carom.click_moves (
    link bigint NOT NULL,
    mark bigint NOT NULL,
    PRIMARY KEY (link, mark)
);

-- Domains that administrators have blocked, for every node.
CREATE TABLE carom.blocked_domains (
    host       text PRIMARY KEY,
    note       text,
    created_at bigint NOT NULL
);

-- Why a link is blocked, broken or reported. A link has a row for each report. The block that
-- visits obey is in the link's options; its row here is what lets it be listed.
CREATE TABLE carom.flags (
    link   bigint NOT NULL,
    kind   bigint NOT NULL,
    number bigint NOT NULL,
    reason text   NOT NULL,
    at     bigint NOT NULL,
    PRIMARY KEY (link, kind, number)
);
CREATE INDEX flags_by_kind ON carom.flags (kind, link);

-- Links whose targets have failed their last checks.
CREATE TABLE carom.failures (
    link  bigint PRIMARY KEY,
    count bigint NOT NULL,
    since bigint NOT NULL
);

-- The latest sweep of each kind, for each set of lists that nodes have.
CREATE TABLE carom.sweeps (
    job           bytea PRIMARY KEY,
    kind          bigint NOT NULL,
    lists         text   NOT NULL,
    is_wanted     bigint NOT NULL DEFAULT 0,
    holder        bigint,
    held_until    bigint NOT NULL DEFAULT 0,
    -- The last link that a sweep under way has done.
    after_id      bigint,
    lists_changed bigint NOT NULL DEFAULT 0,
    started_at    bigint,
    finished_at   bigint,
    checked       bigint NOT NULL DEFAULT 0,
    flagged       bigint NOT NULL DEFAULT 0,
    cleared       bigint NOT NULL DEFAULT 0
);
