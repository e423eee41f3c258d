"""Stateless estimators of a task's curvature."""
