-- Times are seconds since the epoch on the store's clock.

-- One FIFO line, and what has been learned about how long its jobs take.
CREATE TABLE sooner.kind (
    id        {serial},
    queue     TEXT NOT NULL,
    priority  INTEGER NOT NULL,
    task      TEXT NOT NULL,
    label     TEXT NOT NULL,
    size_bin  INTEGER NOT NULL,
    history   TEXT,                       -- a History, as JSON
    taught_at DOUBLE PRECISION,
    used_at   DOUBLE PRECISION NOT NULL,  -- when a producer last asked for this id
    UNIQUE (queue, priority, task, label, size_bin)
);

-- A job and its latest attempt. The wide columns come last, so that scans need not read them.
CREATE TABLE sooner.job (
    seq         {serial},
    kind        BIGINT NOT NULL,
    enqueued_at DOUBLE PRECISION NOT NULL,
    due_at      DOUBLE PRECISION,           -- set if enqueued with a delay
    ready_at    DOUBLE PRECISION NOT NULL,  -- when the latest attempt could, or can, start
    started_at  DOUBLE PRECISION,
    finished_at DOUBLE PRECISION,           -- set exactly in the four final states
    expires_at  DOUBLE PRECISION,
    lease_until DOUBLE PRECISION,           -- set if the job has its own lease, not its worker's
    predicted   DOUBLE PRECISION,           -- the estimate that the last attempt began with
    size        DOUBLE PRECISION,
    worker      BIGINT,
    token       BIGINT,                     -- random for each claim, so never reused
    folded_into BIGINT,                     -- the job whose run stands for this one's
    attempt     INTEGER NOT NULL DEFAULT 0, -- attempts started
    failures    INTEGER NOT NULL DEFAULT 0, -- attempts that spent a retry
    crashes     INTEGER NOT NULL DEFAULT 0, -- attempts lost with their process
    blockers    INTEGER NOT NULL DEFAULT 0, -- unfinished parents; -1 until they are counted
    linked      BOOLEAN NOT NULL DEFAULT FALSE,  -- its end affects other jobs
    awaited     BOOLEAN NOT NULL DEFAULT FALSE,  -- someone wants to be woken at its end
    cancelling  BOOLEAN NOT NULL DEFAULT FALSE,  -- cancelled while running
    state       TEXT NOT NULL,
    id          {key} NOT NULL UNIQUE,
    label       TEXT,                       -- set if not its kind's: kinds ran out, or it folded
    fold_key    {key},                      -- task, queue and coalescing key
    error       TEXT,                       -- a Failure, as JSON
    result      TEXT,
    payload     TEXT NOT NULL
) {churning};
CREATE INDEX job_ready ON sooner.job (kind, ready_at, seq) WHERE state = 'ready';
CREATE INDEX job_scheduled ON sooner.job (ready_at) WHERE state = 'scheduled';
CREATE INDEX job_blocked ON sooner.job (blockers) WHERE state = 'blocked';
CREATE INDEX job_running ON sooner.job (kind) WHERE state = 'running';
CREATE INDEX job_finished ON sooner.job (state, finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX job_expiring ON sooner.job (expires_at)
    WHERE expires_at IS NOT NULL AND attempt = 0 AND folded_into IS NULL AND finished_at IS NULL;
CREATE INDEX job_twins ON sooner.job (fold_key)
    WHERE fold_key IS NOT NULL AND folded_into IS NULL AND blockers = 0 AND finished_at IS NULL;
CREATE INDEX job_folded ON sooner.job (folded_into, seq) WHERE folded_into IS NOT NULL;

-- Attempts that were not their job's last word.
CREATE TABLE sooner.attempt (
    job         BIGINT NOT NULL,
    number      INTEGER NOT NULL,
    ready_at    DOUBLE PRECISION NOT NULL,
    started_at  DOUBLE PRECISION NOT NULL,
    finished_at DOUBLE PRECISION NOT NULL,
    worker      BIGINT,
    ending      TEXT NOT NULL,  -- failed, timeout, crashed, lost, deferred, interrupted, cancelled
    error       TEXT,
    PRIMARY KEY (job, number)
);
CREATE INDEX attempt_finished ON sooner.attempt (finished_at);

CREATE TABLE sooner.dependency (
    child    BIGINT NOT NULL,
    position INTEGER NOT NULL,
    parent   BIGINT NOT NULL,
    strict   BOOLEAN NOT NULL,                -- the child runs only if this parent succeeds
    open     BOOLEAN NOT NULL DEFAULT FALSE,  -- counted in the child's blockers
    PRIMARY KEY (child, position)
);
CREATE INDEX dependency_parent ON sooner.dependency (parent);
CREATE INDEX dependency_open ON sooner.dependency (parent) WHERE open;

-- A worker's row is the lease on its jobs. It stays after the worker stops, to explain waits.
CREATE TABLE sooner.worker (
    id          {serial},
    name        TEXT NOT NULL,
    queues      TEXT,              -- a JSON list; NULL for every queue
    tasks       TEXT,              -- a JSON list; NULL for every task
    slots       INTEGER,           -- NULL if it pulls for consumers of unknown number
    reserve     INTEGER NOT NULL,  -- slots closed to negative priorities
    policy      TEXT NOT NULL,
    limited     TEXT NOT NULL DEFAULT '[]',  -- the tasks that it holds to a concurrency or a rate
    started_at  DOUBLE PRECISION NOT NULL,
    seen_at     DOUBLE PRECISION NOT NULL,
    lease_until DOUBLE PRECISION NOT NULL
);

-- A span in which ready jobs could not start.
CREATE TABLE sooner.hold (
    reason TEXT NOT NULL,    -- paused, gate, limit
    scope  TEXT NOT NULL,    -- queue, task
    name   TEXT NOT NULL,
    worker BIGINT NOT NULL,  -- who was held; 0 for everyone
    since  DOUBLE PRECISION NOT NULL,
    until  DOUBLE PRECISION, -- NULL for a pause in force; a worker extends its spans as it renews
    PRIMARY KEY (worker, reason, scope, name, since)
);
CREATE UNIQUE INDEX hold_open ON sooner.hold (scope, name) WHERE until IS NULL;

-- How far a fleet-wide clock has got: a rate limit's last start, or a cron schedule's last tick.
CREATE TABLE sooner.mark (
    name TEXT PRIMARY KEY,
    at   DOUBLE PRECISION NOT NULL
);
