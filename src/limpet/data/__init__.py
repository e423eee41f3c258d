"""From the user's batches to the model's outputs."""
