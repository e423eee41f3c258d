"""Harnesses that test an estimator or a term against its contract, ours and users' alike."""
