"""Everything that a store holds, as text to search or to compare."""

_TABLES = {
    "SQLite": "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'",
    "PostgreSQL": """
        SELECT relname::text FROM pg_class WHERE relkind = 'r' AND relnamespace =
            (SELECT relnamespace FROM pg_class WHERE oid = 'sooner.job'::regclass)
    """,
}


def dump(store):
    """Return one line for each row of each table."""
    with store.db.session() as session:
        tables = session.column(_TABLES[type(store.db).__name__])
        rows = [
            (name, row) for name in tables for row in session.query(f"SELECT * FROM sooner.{name}")
        ]
    return "\n".join(sorted(map(repr, rows)))
