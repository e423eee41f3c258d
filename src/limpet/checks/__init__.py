"""Tests of an estimator or a term against its contract."""
