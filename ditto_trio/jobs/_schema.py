"""The tables of jobs, which live beside those of the checkpoint store. Never change a released migration.

A job's claim is its run's claim, in `ditto_runs`. Its row in `ditto_jobs` holds:

    driver        who takes it up: 'sql', 'caller' (`JobQueue.drive`) or the name of a dispatcher
    version       of the code that it needs: NULL until it is first claimed, and '' for code without one
    input         JSON, with `args` and `context`
    status        a `JobStatus`. 'running' stays behind when an owner dies, which is how a crash is noticed
    due_at        from when it may be claimed. NULL while it waits for somebody, and once it has ended
    wakes         counts answers, messages and decisions, so that an attempt can tell if it has missed one
    announce_at   from when its dispatcher should be told of it, if that has not been done
    crashes       how often in a row its owner has died with `progress` entries stored
    stop_grace    NULL until somebody asks for a stop
    result        JSON, once it has finished
    error, code   of its last failure

Triggers do the waking. So it is part of the transaction that stores an answer, a message or a decision,
whichever process makes it, even one that knows nothing of jobs.
"""

CHANNEL = "ditto_jobs"
OWNER_PREFIX = "job:"

_TABLES_1 = (
    """CREATE TABLE ditto_jobs (
        run_id {key} PRIMARY KEY REFERENCES ditto_runs ON DELETE CASCADE,
        driver {key} NOT NULL, name {key} NOT NULL, version TEXT, input TEXT NOT NULL,
        status TEXT NOT NULL, due_at DOUBLE PRECISION, changed_at DOUBLE PRECISION NOT NULL,
        wakes BIGINT NOT NULL DEFAULT 0, announce_at DOUBLE PRECISION,
        failures BIGINT NOT NULL DEFAULT 0, crashes BIGINT NOT NULL DEFAULT 0, progress BIGINT,
        stop_grace DOUBLE PRECISION, result TEXT, error TEXT, code TEXT
    )""",
    "CREATE INDEX ditto_jobs_due ON ditto_jobs (driver, name, due_at) WHERE due_at IS NOT NULL",
    "CREATE INDEX ditto_jobs_by_status ON ditto_jobs (status, changed_at)",
    "CREATE INDEX ditto_jobs_to_announce ON ditto_jobs (driver, announce_at) WHERE announce_at IS NOT NULL",
    """CREATE TABLE ditto_schedules (
        driver {key}, id {key}, name {key} NOT NULL, input TEXT NOT NULL, cron TEXT NOT NULL,
        timezone TEXT NOT NULL, next_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (driver, id)
    )""",
)

_WAKE_1 = """
    UPDATE ditto_jobs SET wakes = wakes + 1,
        due_at = CASE WHEN status IN ('paused', 'sleeping', 'unknown') THEN {now} ELSE due_at END,
        status = CASE WHEN status IN ('paused', 'sleeping', 'unknown') THEN 'queued' ELSE status END,
        announce_at = CASE WHEN driver <> 'sql' THEN {now} END
    WHERE driver <> 'caller' AND run_id = NEW."""
_ON_INPUT_1 = """
    ditto_wake_on_input AFTER INSERT ON ditto_run_entries FOR EACH ROW
    WHEN (substr(NEW.key, 1, 7) = 'answer:' OR substr(NEW.key, 1, 8) = 'message:')"""
# A decision is written under a claim. Waking on the claim too covers a process that dies before its release.
_ON_DECISION_1 = """
    ditto_wake_on_decision AFTER UPDATE OF owner ON ditto_runs FOR EACH ROW
    WHEN (substr(coalesce(NEW.owner, OLD.owner), 1, 4) <> 'job:')"""

_SQLITE_1 = (
    f"CREATE TRIGGER {_ON_INPUT_1} BEGIN {_WAKE_1}run_id; END",
    f"CREATE TRIGGER {_ON_DECISION_1} BEGIN {_WAKE_1}id; END",
)
_POSTGRES_1 = (
    *(
        f"""CREATE FUNCTION ditto_wake_by_{column}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            {_WAKE_1}{column};
            IF FOUND THEN PERFORM pg_notify('ditto_jobs', 'work'); END IF;
            RETURN NULL;
        END $$"""
        for column in ("id", "run_id")
    ),
    f"CREATE TRIGGER {_ON_INPUT_1} EXECUTE FUNCTION ditto_wake_by_run_id()",
    f"CREATE TRIGGER {_ON_DECISION_1} EXECUTE FUNCTION ditto_wake_by_id()",
)

MIGRATIONS: dict[str, list[tuple[str, ...]]] = {
    "sqlite": [(*_TABLES_1, *_SQLITE_1)],
    "postgres": [(*_TABLES_1, *_POSTGRES_1)],
}
