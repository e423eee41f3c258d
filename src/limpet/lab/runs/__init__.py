"""One run: from a user's few choices to its settings, and on to its record."""
