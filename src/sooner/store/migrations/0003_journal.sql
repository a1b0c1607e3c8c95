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
