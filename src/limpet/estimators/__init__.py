"""Frozen, stateless recipes for measuring a task's curvature."""
