"""Sweeps: from an experiment file to a folder of records, and what those records say."""
