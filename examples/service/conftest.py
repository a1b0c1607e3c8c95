"""Tests use files of their own, or for both the shop and its jobs, $TEST_DATABASE_URL."""

import os
from tempfile import TemporaryDirectory

folder = TemporaryDirectory()
postgres = os.environ.get("TEST_DATABASE_URL")  # postgresql+asyncpg://...
os.environ["DATABASE_URL"] = postgres or f"sqlite+aiosqlite:///{folder.name}/shop.db"
os.environ["SOONER_URL"] = postgres or f"{folder.name}/sooner.db"
