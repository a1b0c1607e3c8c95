"""The schema, as numbered SQL files, and the steps of a migration that SQL cannot take."""
