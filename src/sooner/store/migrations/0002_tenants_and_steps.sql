-- A job carries its own names, and its `kind` is a hash of them. `renumbering.py` has run first.
ALTER TABLE sooner.job ADD COLUMN queue TEXT NOT NULL DEFAULT '';
ALTER TABLE sooner.job ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sooner.job ADD COLUMN task TEXT NOT NULL DEFAULT '';
ALTER TABLE sooner.job ADD COLUMN size_bin INTEGER NOT NULL DEFAULT -1;
ALTER TABLE sooner.job ADD COLUMN tenant {key} NOT NULL DEFAULT '';
-- The other queue that runs the job, which is only recorded here. NULL for Sooner's own.
ALTER TABLE sooner.job ADD COLUMN external TEXT;
DROP INDEX sooner.job_ready;
-- A new token keeps a worker of version 1 from settling the jobs that it holds.
UPDATE sooner.job
SET kind = new.id, queue = new.queue, priority = new.priority, task = new.task, label = new.label,
    size_bin = new.size_bin, linked = linked AND finished_at IS NULL,
    token = CASE WHEN state = 'running' AND lease_until IS NULL THEN -token ELSE token END,
    external = CASE WHEN substr(new.task, 1, 7) = 'celery:' THEN 'celery' END
FROM (
    SELECT old, renumbered.id, renumbered.label, queue, priority, task, size_bin, own
    FROM sooner.renumbered JOIN sooner.kind ON kind.id = old
) AS new
WHERE job.kind = new.old AND coalesce(job.label, '?') = coalesce(new.own, '?')
    AND (job.label IS NULL) = (new.own IS NULL);
CREATE INDEX job_ready ON sooner.job (tenant, kind, ready_at, seq) WHERE state = 'ready';
ALTER TABLE sooner.job RENAME COLUMN blockers TO unmet;
-- Attempts lost with their worker. `crashes` now counts only those lost with their own process.
ALTER TABLE sooner.job ADD COLUMN losses INTEGER NOT NULL DEFAULT 0;
-- It was claimed under a limit, so its end makes room for others.
ALTER TABLE sooner.job ADD COLUMN limited BOOLEAN NOT NULL DEFAULT FALSE;
-- The failed job whose end cancelled this one, at any remove.
ALTER TABLE sooner.job ADD COLUMN doomed_by BIGINT;
-- The jobs of one lock_key run one at a time. All but the one that holds it are `behind`.
ALTER TABLE sooner.job ADD COLUMN lock_key {key};
ALTER TABLE sooner.job ADD COLUMN behind BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX job_locking ON sooner.job (lock_key, behind, seq)
    WHERE lock_key IS NOT NULL AND folded_into IS NULL AND finished_at IS NULL;
-- `linked` now means that others wait for the job, and is cleared once they have heard of its end.
CREATE INDEX job_ended ON sooner.job (seq) WHERE linked AND finished_at IS NOT NULL;
CREATE INDEX job_duplicates ON sooner.job (folded_into)
    WHERE folded_into IS NOT NULL AND finished_at IS NULL;

-- What has been learned about how long a kind's jobs take. No job depends on these rows.
CREATE TABLE sooner.estimate (
    kind     BIGINT PRIMARY KEY,
    queue    TEXT NOT NULL,
    priority INTEGER NOT NULL,
    task     TEXT NOT NULL,
    label    TEXT NOT NULL,
    size_bin INTEGER NOT NULL,
    tenant   TEXT NOT NULL,
    refused_by TEXT NOT NULL,
    history  TEXT NOT NULL,  -- a History, as JSON
    saved_at DOUBLE PRECISION NOT NULL
);
CREATE INDEX estimate_saved ON sooner.estimate (saved_at);
INSERT INTO sooner.estimate
SELECT renumbered.id, queue, priority, task, kind.label, size_bin, '', '', history, taught_at
FROM sooner.kind JOIN sooner.renumbered ON old = kind.id AND own IS NULL
WHERE history IS NOT NULL;

-- Totals for each task, which only ever grow.
CREATE TABLE sooner.counter (
    task  TEXT NOT NULL,
    name  TEXT NOT NULL,
    value DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (task, name)
);
INSERT INTO sooner.counter
SELECT task, 'succeeded', sum(runs)
FROM sooner.kind JOIN sooner.renumbered ON old = kind.id AND own IS NULL GROUP BY task;

DROP TABLE sooner.renumbered;
DROP TABLE sooner.kind;

-- One run of a worker, under a random id. A worker of version 1 that is still up finds its row
-- gone, registers again in the table of the old name, and exits on the id that it is given.
-- That id is a REGCLASS because PostgreSQL must compare it with a number, yet show it as a name.
ALTER TABLE sooner.worker RENAME TO worker_session;
CREATE VIEW sooner."a newer Sooner has upgraded this store: upgrade this worker" AS SELECT 1;
CREATE TABLE sooner.worker (
    id REGCLASS DEFAULT 'sooner."a newer Sooner has upgraded this store: upgrade this worker"',
    name TEXT, queues TEXT, tasks TEXT, slots INTEGER, reserve INTEGER, policy TEXT, limited TEXT,
    started_at DOUBLE PRECISION, seen_at DOUBLE PRECISION, lease_until DOUBLE PRECISION,
    -- Makes its search for abandoned jobs ambiguous, or that would find every running job.
    token BIGINT
);
-- A statement that it prepared for the old table would fail for ever, so make it connect anew.
{postgres
    CREATE FUNCTION sooner.reconnect() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_terminate_backend(pg_backend_pid()) FROM pg_prepared_statements
        WHERE statement ~ 'INSERT INTO \S+worker\s';
        RETURN NULL;
    END $$;
    CREATE TRIGGER reconnect BEFORE UPDATE ON sooner.worker EXECUTE FUNCTION sooner.reconnect();
}
ALTER TABLE sooner.worker_session ADD COLUMN stopping_at DOUBLE PRECISION;

-- A hash that failed jobs with one cause share. NULL until they have been grouped.
ALTER TABLE sooner.job ADD COLUMN cause BIGINT;
CREATE INDEX job_failed ON sooner.job (state, cause, finished_at) WHERE state = 'failed';

-- The other queue whose worker this is, as in `job.external`. NULL for Sooner's own.
ALTER TABLE sooner.worker_session ADD COLUMN system TEXT;
UPDATE sooner.worker_session SET system = 'celery' WHERE substr(policy, 1, 7) = 'celery:';
-- Short-lived state that an integration's processes share.
CREATE TABLE sooner.shared_value (
    name     TEXT PRIMARY KEY,
    value    TEXT NOT NULL,
    saved_at DOUBLE PRECISION NOT NULL
);
DELETE FROM sooner.mark WHERE substr(name, 1, 7) = 'celery:';

-- A fingerprint of a Python worker's code, and those of the workers that did not understand a job.
ALTER TABLE sooner.worker_session ADD COLUMN code TEXT NOT NULL DEFAULT '';
ALTER TABLE sooner.job ADD COLUMN refused_by TEXT NOT NULL DEFAULT '';
-- For how long the oldest ready job of a task has had workers, but none that could take it.
CREATE TABLE sooner.unserved (
    queue   TEXT NOT NULL,
    task    TEXT NOT NULL,
    oldest  DOUBLE PRECISION NOT NULL,
    seconds DOUBLE PRECISION NOT NULL,
    seen_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (queue, task)
);

-- For each task with size="auto": how its arguments become hints, and who is learning that.
CREATE TABLE sooner.recipe (
    task        TEXT PRIMARY KEY,
    recipe      TEXT NOT NULL,  -- a Recipe, as JSON
    learner     BIGINT NOT NULL,
    lease_until DOUBLE PRECISION NOT NULL
);

-- Tenants. `shares.py` explains arrivals and shares.
CREATE INDEX job_tenant ON sooner.job (tenant, seq) WHERE tenant <> '';
CREATE TABLE sooner.tenant (
    name   {key} PRIMARY KEY,
    weight DOUBLE PRECISION NOT NULL  -- a tenant of weight 1 has no row
);
CREATE TABLE sooner.arrival (
    id         {serial},
    tenant     {key} NOT NULL,
    group_id   BIGINT NOT NULL,  -- a hash of the next four
    queue      TEXT NOT NULL,
    priority   INTEGER NOT NULL,
    task       TEXT NOT NULL,
    refused_by TEXT NOT NULL,
    since      DOUBLE PRECISION NOT NULL
);
CREATE TABLE sooner.share (
    tenant     {key} NOT NULL,
    group_id   BIGINT NOT NULL,
    queue      TEXT NOT NULL,
    priority   INTEGER NOT NULL,
    task       TEXT NOT NULL,
    refused_by TEXT NOT NULL,
    since      DOUBLE PRECISION NOT NULL,      -- when it began to wait, which breaks ties
    used       DOUBLE PRECISION NOT NULL,      -- the tenant's slot seconds, over its weight
    version    BIGINT NOT NULL DEFAULT 0,
    state      TEXT NOT NULL DEFAULT 'open',   -- open, limited, idle
    until      DOUBLE PRECISION,               -- when a limited one opens, or an idle one may go
    PRIMARY KEY (tenant, group_id)
);
CREATE INDEX share_open ON sooner.share (group_id, used, since) WHERE state = 'open';
CREATE INDEX share_limited ON sooner.share (until) WHERE state = 'limited';
CREATE INDEX share_idle ON sooner.share (until) WHERE state = 'idle';
-- How far virtual time has got in a lane, for the workers that serve these queues.
CREATE TABLE sooner.lane (
    queues     TEXT NOT NULL,  -- empty for every queue
    priority   INTEGER NOT NULL,
    floor      DOUBLE PRECISION NOT NULL,
    untenanted DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (queues, priority)
);
-- How the policy picked a running job, for other workers to see. NULL for a tiny one.
ALTER TABLE sooner.job ADD COLUMN mark INTEGER;

-- Limits. A bucket is one limit's rate and hold, for one tenant or, with a tab, for everyone.
CREATE TABLE sooner.bucket (
    tenant     {key} NOT NULL,
    name       TEXT NOT NULL,
    debt       DOUBLE PRECISION NOT NULL DEFAULT 0,  -- cost not yet paid off, as of paid_at
    paid_at    DOUBLE PRECISION NOT NULL DEFAULT 0,
    full_at    DOUBLE PRECISION NOT NULL DEFAULT 0,
    held_until DOUBLE PRECISION NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, name)
);
INSERT INTO sooner.bucket (tenant, name, debt, paid_at, full_at)
SELECT '	', 'task ' || substr(name, 6), 1, at, at + 31 * 86400
FROM sooner.mark WHERE substr(name, 1, 5) = 'rate ';
DELETE FROM sooner.mark WHERE substr(name, 1, 5) = 'rate ';
ALTER TABLE sooner.job ADD COLUMN costs TEXT;  -- a JSON object, by limit; each is 1 if not given
ALTER TABLE sooner.worker_session ADD COLUMN limits TEXT NOT NULL DEFAULT 'null';  -- JSON, by task

ALTER TABLE sooner.job ADD COLUMN meta TEXT;  -- a JSON object
-- A copy of a failed or expired job, until an `on_failure` hook has heard of it.
CREATE TABLE sooner.failure_notice (
    id          {serial},
    hook        TEXT NOT NULL,  -- empty until a worker has made a notice for each of its hooks
    tries       INTEGER NOT NULL DEFAULT 0,
    due_at      DOUBLE PRECISION NOT NULL,
    failed_at   DOUBLE PRECISION NOT NULL,
    job         TEXT NOT NULL,
    task        TEXT NOT NULL,
    queue       TEXT NOT NULL,
    tenant      TEXT NOT NULL,
    state       TEXT NOT NULL,
    attempts    INTEGER NOT NULL,
    folded_into TEXT,
    error       TEXT,
    meta        TEXT
);
CREATE INDEX failure_notice_due ON sooner.failure_notice (hook, due_at);

-- A flow is a job that has stored a step or a wait. This is when the run that first did so began.
ALTER TABLE sooner.job ADD COLUMN flow_since DOUBLE PRECISION;
-- Its last run ended at a wait. It is `scheduled` if that has a deadline, and otherwise `blocked`.
ALTER TABLE sooner.job ADD COLUMN suspended BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE sooner.job ADD COLUMN joining INTEGER NOT NULL DEFAULT 0;
-- A flow's edges have negative positions. This one is to a job that the flow itself enqueued.
ALTER TABLE sooner.dependency ADD COLUMN own BOOLEAN NOT NULL DEFAULT FALSE;
CREATE TABLE sooner.step (
    job         BIGINT NOT NULL,
    key         {key} NOT NULL,
    name        TEXT NOT NULL,     -- of the function, or of the message
    kind        TEXT NOT NULL,     -- step, sleep, receive, join
    attempt     INTEGER,           -- that last wrote it; NULL for an exception that no retry undoes
    started_at  DOUBLE PRECISION NOT NULL,
    finished_at DOUBLE PRECISION,  -- NULL for a wait that is not over
    until       DOUBLE PRECISION,  -- a wait's deadline
    result      TEXT,
    error       TEXT,              -- an exception that the job's code caught
    arguments   TEXT,              -- a hash of a step's, which shows if calls change their order
    path        BIGINT NOT NULL,   -- a hash of the calls that had raised before it
    diverged    BOOLEAN NOT NULL,  -- by then, a call that had raised was to run again
    PRIMARY KEY (job, key)
);
CREATE INDEX step_waiting ON sooner.step (job, attempt) WHERE finished_at IS NULL;
-- Messages that their job has yet to receive.
CREATE TABLE sooner.message (
    job     BIGINT NOT NULL,
    number  INTEGER NOT NULL,
    total   INTEGER NOT NULL,  -- bytes, of this one and those before it
    sent_at DOUBLE PRECISION NOT NULL,
    name    TEXT NOT NULL,
    value   TEXT NOT NULL,
    PRIMARY KEY (job, number)
);
CREATE TABLE sooner.progress (
    job      BIGINT PRIMARY KEY,
    fraction DOUBLE PRECISION NOT NULL,
    message  TEXT NOT NULL
);

-- For a debounced job: the time past which further triggers cannot put its run off.
ALTER TABLE sooner.job ADD COLUMN latest_at DOUBLE PRECISION;
-- Seconds for which its last attempt held the GIL or the event loop of a shared process.
ALTER TABLE sooner.job ADD COLUMN hogged DOUBLE PRECISION;
CREATE INDEX job_hogged ON sooner.job (finished_at) WHERE hogged IS NOT NULL;
CREATE TABLE sooner.task (
    name {key} PRIMARY KEY,
    spec TEXT NOT NULL  -- a TaskSpec, as JSON
);
CREATE TABLE sooner.schedule (
    name       {key} PRIMARY KEY,
    expression TEXT NOT NULL,
    zone       TEXT NOT NULL,
    task       {key} NOT NULL,
    next_at    DOUBLE PRECISION NOT NULL,
    set_at     DOUBLE PRECISION NOT NULL,  -- when it was made, or last ticked
    version    BIGINT NOT NULL,            -- changes with every write
    options    TEXT NOT NULL,
    payload    TEXT NOT NULL
);
CREATE INDEX schedule_due ON sooner.schedule (task, next_at);
CREATE INDEX schedule_set ON sooner.schedule (set_at);
