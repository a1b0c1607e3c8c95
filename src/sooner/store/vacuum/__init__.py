"""Keeping statements quick on PostgreSQL while an old transaction holds vacuum back."""
