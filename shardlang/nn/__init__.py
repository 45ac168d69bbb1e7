"""Modules: sharding their parameters, and their state dicts."""
