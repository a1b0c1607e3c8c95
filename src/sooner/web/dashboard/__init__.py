"""The dashboard's pages and actions."""
