"""The networks that runs train: the benchmarks' own, and a user's."""
