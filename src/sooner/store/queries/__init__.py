"""Read-only queries, for handles, pages and reports."""
