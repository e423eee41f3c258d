"""All that knows tokenizers: chat formats, generation, a model's own kinds and the cache."""
