"""The weights of a model: by name, with their adapters, and as changes since an anchor."""
