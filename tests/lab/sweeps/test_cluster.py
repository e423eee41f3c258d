import torch

from limpet.lab.sweeps import cluster


def test_a_worker_takes_the_threads_that_omp_num_threads_asks_for(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(cluster, "attempt", lambda *_: torch.get_num_threads())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as under Dask's nanny
    try:
        assert cluster._attempt_in_turn(None, None) == 2
    finally:
        torch.set_num_threads(threads)
