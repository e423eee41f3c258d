"""Collectives, FSDP2 and DeepSpeed. Other packages use them only through this one."""
