"""Training a network on one task after another, and scoring it."""
