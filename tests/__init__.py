"""A regular package, so that a `tests` which some dependency installs cannot shadow it."""
