"""The structures that curvature can have, one file each."""
