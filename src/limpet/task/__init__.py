"""A finished task, and running its model without side effects."""

from limpet.task.finished import Task, cut_off_error, open_task

__all__ = ["Task", "cut_off_error", "open_task"]
