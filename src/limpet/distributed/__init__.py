"""Collectives, FSDP2 and DeepSpeed. No other package knows them."""
