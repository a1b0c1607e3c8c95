-- A worker of version 2 must stop: its next claim names this column, and then finds the upgrade.
-- A new token keeps it from settling the jobs that it holds.
ALTER TABLE sooner.job RENAME COLUMN mark TO overtook;
UPDATE sooner.job SET token = -token
WHERE state = 'running' AND lease_until IS NULL AND external IS NULL AND token > 0;

-- The arguments with which a coalesced flow began. They may be those of one of its duplicates.
ALTER TABLE sooner.job ADD COLUMN flow_payload TEXT;
-- A flow with several joins under way resumes once `joining` has fallen to this.
ALTER TABLE sooner.job ADD COLUMN resume_at_joining INTEGER NOT NULL DEFAULT 0;
-- Seconds for which an attempt had lent its slot to other jobs. NULL if it never did.
ALTER TABLE sooner.job ADD COLUMN paused DOUBLE PRECISION;
ALTER TABLE sooner.attempt ADD COLUMN paused DOUBLE PRECISION;

-- The journal's columns are described at `Entry`. A row of version 2 has the `number` 0.
ALTER TABLE sooner.step RENAME TO journal;
ALTER TABLE sooner.journal DROP COLUMN path;
ALTER TABLE sooner.journal DROP COLUMN diverged;
ALTER TABLE sooner.journal ADD COLUMN number INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sooner.journal ADD COLUMN position INTEGER;
ALTER TABLE sooner.journal ADD COLUMN made_after INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sooner.journal ADD COLUMN scope TEXT NOT NULL DEFAULT '';
ALTER TABLE sooner.journal ADD COLUMN origin TEXT NOT NULL DEFAULT '';
ALTER TABLE sooner.journal ADD COLUMN awaitable BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE sooner.journal ADD COLUMN interrupted BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE sooner.journal ADD COLUMN outside INTEGER NOT NULL DEFAULT 0;

-- What a job has emitted.
CREATE TABLE sooner.event (
    job        BIGINT NOT NULL,
    number     INTEGER NOT NULL,  -- from 1, with no gaps
    total      INTEGER NOT NULL,  -- bytes, of this one and those before it
    attempt    INTEGER NOT NULL,
    emitted_at DOUBLE PRECISION NOT NULL,
    source     {key} NOT NULL,    -- the stretch of code that emitted it; empty once the job restarts
    step       TEXT,              -- the name of the step that emitted it
    call       INTEGER,           -- and that call's `number` in the journal
    replaces   INTEGER,           -- its source began again, so its events from this one on are void
    value      TEXT NOT NULL,
    PRIMARY KEY (job, number)
);
CREATE INDEX event_source ON sooner.event (job, source);

-- When the job was last retried by hand. Each attempt keeps the value that it began with.
ALTER TABLE sooner.job ADD COLUMN retried_at DOUBLE PRECISION;
ALTER TABLE sooner.attempt ADD COLUMN retried_at DOUBLE PRECISION;

-- When a counter was first written. The tasks that were counted first keep their names in metrics.
ALTER TABLE sooner.counter ADD COLUMN since DOUBLE PRECISION NOT NULL DEFAULT 0;

-- What blocks a job, or what blocked it last. The values are described at `Blocker`.
ALTER TABLE sooner.job ADD COLUMN blocked_by TEXT NOT NULL DEFAULT '';
ALTER TABLE sooner.attempt ADD COLUMN blocked_by TEXT NOT NULL DEFAULT '';
-- Version 2 did not record this for a wait that is over. Its reports blamed a first wait on the
-- lock if the job's parents had ended within the first half of that wait, and so does this.
UPDATE sooner.job SET blocked_by = CASE
        WHEN lock_key IS NOT NULL AND coalesce((
            SELECT max(coalesce(ended.finished_at, job.ready_at)) FROM sooner.dependency
            JOIN sooner.job AS ended ON ended.seq {is dependency.parent}
            WHERE child = job.seq AND position >= 0
        ), 0) < (enqueued_at + ready_at) / 2 THEN 'lock'
        WHEN EXISTS (SELECT 1 FROM sooner.dependency WHERE child = job.seq AND position = 0)
            THEN 'parents'
        ELSE 'key'
    END
WHERE ready_at > coalesce(due_at, enqueued_at) AND (
    lock_key IS NOT NULL OR fold_key IS NOT NULL
    OR EXISTS (SELECT 1 FROM sooner.dependency WHERE child = job.seq AND position = 0)
);
UPDATE sooner.attempt SET blocked_by = job.blocked_by FROM sooner.job
WHERE job.blocked_by <> '' AND attempt.job {is job.seq} AND number = 1;
UPDATE sooner.job SET blocked_by = ''
WHERE blocked_by <> ''
    AND (state = 'scheduled' OR attempt > CASE WHEN started_at IS NULL THEN 0 ELSE 1 END);
-- These jobs are blocked now, or were blocked when they ended.
UPDATE sooner.job
SET blocked_by = CASE
        WHEN suspended AND state IN ('blocked', 'scheduled') THEN 'suspension'
        WHEN unmet < 0 THEN 'admission'
        WHEN folded_into IS NOT NULL THEN 'fold'
        WHEN unmet > 0 OR doomed_by IS NOT NULL THEN 'parents'
        WHEN behind THEN 'lock'
        ELSE 'key'
    END,
    ready_at = CASE WHEN folded_into IS NULL AND finished_at > ready_at
        THEN finished_at ELSE ready_at END
WHERE state = 'blocked' OR (suspended AND state = 'scheduled') OR unmet <> 0 OR behind
    OR folded_into IS NOT NULL OR doomed_by IS NOT NULL;
-- `pending` counts a job's unfinished parents or, while the job awaits confirmation, the callers'
-- transactions that have stored it. As `unmet`, it was -1 for a job that awaited admission. The new
-- name keeps a producer of version 2 from storing a job in that way, which nobody would admit.
DROP INDEX sooner.job_twins;
ALTER TABLE sooner.job RENAME COLUMN unmet TO pending;
UPDATE sooner.job SET pending = 0 WHERE pending < 0;
CREATE INDEX job_twins ON sooner.job (fold_key)
    WHERE fold_key IS NOT NULL AND folded_into IS NULL AND finished_at IS NULL
        AND pending = 0 AND blocked_by <> 'admission';
ALTER TABLE sooner.job RENAME COLUMN doomed_by TO cancelled_by;
DROP INDEX sooner.job_blocked;
CREATE INDEX job_blocked ON sooner.job (blocked_by, seq) WHERE state = 'blocked';

-- A schedule that is declared in code, by @app.cron or @app.every, is a row like any other.
ALTER TABLE sooner.schedule ADD COLUMN declared BOOLEAN NOT NULL DEFAULT FALSE;
-- The last tick that made a job, and that job's id. Both are NULL until there has been one.
ALTER TABLE sooner.schedule ADD COLUMN last_at DOUBLE PRECISION;
ALTER TABLE sooner.schedule ADD COLUMN last_job TEXT;
-- The latest run of ticks that made no job: how many they were, and the time of the first.
ALTER TABLE sooner.schedule ADD COLUMN missed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sooner.schedule ADD COLUMN missed_at DOUBLE PRECISION;
-- The name of the schedule that made a job.
ALTER TABLE sooner.job ADD COLUMN schedule {key};
CREATE INDEX job_of_schedule ON sooner.job (schedule, seq) WHERE schedule IS NOT NULL;
-- Version 2 kept only a name and a last tick for these. The first worker that declares one fills in
-- the rest, and works out the next tick from `set_at`. The name begins with a tab.
INSERT INTO sooner.schedule (
    name, expression, zone, task, next_at, set_at, version, options, payload, declared
)
SELECT '	' || name, '', '', '', 0, at, 0, '{}', '{}', TRUE
FROM sooner.mark WHERE substr(name, 1, 5) = 'cron ';
DELETE FROM sooner.mark WHERE substr(name, 1, 5) = 'cron ';

-- Version 2 gave one cause to errors that call for different actions, so group them all again.
UPDATE sooner.job SET cause = NULL WHERE state = 'failed' AND cause IS NOT NULL;

-- What a tenant has had of the shared limits on this task. The columns are described at `Usage`.
ALTER TABLE sooner.share ADD COLUMN spent DOUBLE PRECISION NOT NULL DEFAULT 0;
ALTER TABLE sooner.share ADD COLUMN correction DOUBLE PRECISION NOT NULL DEFAULT 0;
CREATE INDEX share_spent ON sooner.share (group_id, spent, since) WHERE state = 'open';
ALTER TABLE sooner.bucket ADD COLUMN largest DOUBLE PRECISION NOT NULL DEFAULT 0;  -- see `Allowance`
ALTER TABLE sooner.bucket ADD COLUMN ledger TEXT;  -- a `Ledger`, as JSON
-- A tenant's own sizes of a per-tenant limit. Where one is NULL, the limit's declaration holds.
CREATE TABLE sooner.tenant_limit (
    tenant      {key} NOT NULL,
    name        TEXT NOT NULL,
    concurrency INTEGER,
    rate        DOUBLE PRECISION,
    burst       DOUBLE PRECISION,
    PRIMARY KEY (tenant, name)
);

-- These only made a running worker of version 1 exit with a message. With no table of that name it
-- can still neither register nor take jobs back.
DROP TABLE sooner.worker;
DROP VIEW sooner."a newer Sooner has upgraded this store: upgrade this worker";
{postgres DROP FUNCTION sooner.reconnect; }

-- The `seq` of the job that stands for the call of a batched task in which this job last ran.
ALTER TABLE sooner.job ADD COLUMN batch BIGINT;
-- After such a call has failed, these say how the job is called next. See `Split`.
ALTER TABLE sooner.job ADD COLUMN split BIGINT;
ALTER TABLE sooner.job ADD COLUMN probe INTEGER;
-- The `BatchRule` of each batched task, as JSON.
ALTER TABLE sooner.worker_session ADD COLUMN batches TEXT NOT NULL DEFAULT '{}';

-- The dedicated queues, as a JSON list, that a worker leaves alone because it names no queue.
ALTER TABLE sooner.worker_session ADD COLUMN avoids TEXT NOT NULL DEFAULT '[]';

-- What keeps statements quick while vacuum is held back. `vacuum/` explains it.
{postgres
    -- The transaction that wrote this version of the row.
    ALTER TABLE sooner.job ADD COLUMN written xid8 DEFAULT '0';
    ALTER TABLE sooner.job ALTER COLUMN written SET DEFAULT pg_current_xact_id();
    ALTER TABLE sooner.arrival ADD COLUMN written xid8 DEFAULT pg_current_xact_id();
    DROP INDEX sooner.job_running, sooner.job_twins;
    CREATE INDEX job_running ON sooner.job (written) WHERE state = 'running';
    CREATE INDEX job_twins ON sooner.job (fold_key, seq)
        WHERE fold_key IS NOT NULL AND folded_into IS NULL AND finished_at IS NULL
            AND pending = 0 AND blocked_by <> 'admission';
    -- `written` is never NULL. Saying so keeps statements that do not name it from these indexes.
    CREATE INDEX job_written ON sooner.job (written, state, tenant)
        WHERE written IS NOT NULL AND (finished_at IS NULL AND state <> 'running' OR linked);
    CREATE INDEX job_lock_written ON sooner.job (written, lock_key)
        WHERE written IS NOT NULL AND lock_key IS NOT NULL AND finished_at IS NULL;
    CREATE INDEX job_fold_written ON sooner.job (written, fold_key)
        WHERE written IS NOT NULL AND fold_key IS NOT NULL AND finished_at IS NULL;
    CREATE INDEX arrival_written ON sooner.arrival (written);

    -- One row. Its id rises with each move, so that its newest version is found first.
    CREATE TABLE sooner.bookmark (
        id         BIGINT PRIMARY KEY,
        written    xid8,    -- NULL while vacuum is not held back
        since      xid8,    -- it saw no transaction from this one on,
        open       xid8[],  -- nor these earlier ones
        running    xid8[],  -- those, and the ones that wrote the jobs that were running
        oldest     BIGINT,  -- the id of the transaction that vacuum waits for,
        held_since DOUBLE PRECISION,  -- and since when workers have seen it do so
        set_at     DOUBLE PRECISION,
        due_at     DOUBLE PRECISION
    );
    INSERT INTO sooner.bookmark (id) VALUES (0);
    CREATE TABLE sooner.front (
        bookmark BIGINT NOT NULL,
        name     TEXT NOT NULL,
        key      TEXT NOT NULL,
        kind     BIGINT NOT NULL,
        first    DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (bookmark, name, key, kind)
    );
    CREATE TABLE sooner.generation (
        name   TEXT NOT NULL,    -- of a table
        number BIGINT NOT NULL,
        began  BIGINT NOT NULL,  -- the id of a transaction of that time
        PRIMARY KEY (name, number)
    );
    INSERT INTO sooner.generation SELECT name, 0, 0
    FROM unnest(ARRAY['share', 'lane', 'bucket', 'worker_session', 'estimate', 'counter']) AS name;
    CREATE FUNCTION sooner.generation_of(TEXT) RETURNS BIGINT STABLE
        RETURN (SELECT number FROM sooner.generation WHERE name = $1 ORDER BY number DESC LIMIT 1);
    ALTER TABLE sooner.share
        ADD COLUMN generation BIGINT NOT NULL DEFAULT sooner.generation_of('share'),
        DROP CONSTRAINT share_pkey, ADD PRIMARY KEY (tenant, generation, group_id);
    ALTER TABLE sooner.lane
        ADD COLUMN generation BIGINT NOT NULL DEFAULT sooner.generation_of('lane'),
        DROP CONSTRAINT lane_pkey, ADD PRIMARY KEY (generation, queues, priority);
    ALTER TABLE sooner.bucket
        ADD COLUMN generation BIGINT NOT NULL DEFAULT sooner.generation_of('bucket'),
        DROP CONSTRAINT bucket_pkey, ADD PRIMARY KEY (tenant, generation, name);
    ALTER TABLE sooner.worker_session
        ADD COLUMN generation BIGINT NOT NULL DEFAULT sooner.generation_of('worker_session'),
        DROP CONSTRAINT worker_pkey, ADD PRIMARY KEY (generation, id);
    ALTER TABLE sooner.estimate
        ADD COLUMN generation BIGINT NOT NULL DEFAULT sooner.generation_of('estimate'),
        DROP CONSTRAINT estimate_pkey, ADD PRIMARY KEY (kind, generation);
    ALTER TABLE sooner.counter
        ADD COLUMN generation BIGINT NOT NULL DEFAULT sooner.generation_of('counter'),
        DROP CONSTRAINT counter_pkey, ADD PRIMARY KEY (generation, task, name);
    -- The `+ 0` keeps these for the one statement that starts a generation.
    CREATE INDEX share_generation ON sooner.share ((generation + 0));
    CREATE INDEX lane_generation ON sooner.lane ((generation + 0));
    CREATE INDEX bucket_generation ON sooner.bucket ((generation + 0));
    CREATE INDEX worker_session_generation ON sooner.worker_session ((generation + 0));
    CREATE INDEX estimate_generation ON sooner.estimate ((generation + 0));
    CREATE INDEX counter_generation ON sooner.counter ((generation + 0));
    DROP INDEX sooner.share_open, sooner.share_limited, sooner.share_idle, sooner.share_spent;
    CREATE INDEX share_open ON sooner.share (generation, group_id, used, since) WHERE state = 'open';
    CREATE INDEX share_spent ON sooner.share (generation, group_id, spent, since)
        WHERE state = 'open';
    CREATE INDEX share_limited ON sooner.share (generation, until) WHERE state = 'limited';
    CREATE INDEX share_idle ON sooner.share (generation, until) WHERE state = 'idle';
}

-- The names of the schedules that a worker's code declares, as a JSON array.
ALTER TABLE sooner.worker_session ADD COLUMN schedules TEXT NOT NULL DEFAULT '[]';
