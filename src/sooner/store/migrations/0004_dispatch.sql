-- A schedule that is declared in code, by @app.cron or @app.every, is now a row like any other.
ALTER TABLE sooner.schedule ADD COLUMN declared BOOLEAN NOT NULL DEFAULT FALSE;
-- The last tick that made a job, and that job's id. Both are NULL until there has been one.
ALTER TABLE sooner.schedule ADD COLUMN last_at DOUBLE PRECISION;
ALTER TABLE sooner.schedule ADD COLUMN last_job TEXT;
-- Version 2 kept only a name and a last tick for these. The first worker that declares one fills in
-- the rest, and works out the next tick from `set_at`. The name begins with a tab.
INSERT INTO sooner.schedule (
    name, expression, zone, task, next_at, set_at, version, options, payload, declared
)
SELECT '	' || name, '', '', '', 0, at, 0, '{}', '{}', TRUE
FROM sooner.mark WHERE substr(name, 1, 5) = 'cron ';
DELETE FROM sooner.mark WHERE substr(name, 1, 5) = 'cron ';
