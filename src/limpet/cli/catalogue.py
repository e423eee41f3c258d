"""`limpet list`."""

from limpet.lab.catalogue import show_catalogue


def list_choices() -> None:
    """List the benchmarks, methods, settings and experiments."""
    show_catalogue()
