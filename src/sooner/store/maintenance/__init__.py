"""Keeping a store in order: periodic upkeep, pruning and copying."""
