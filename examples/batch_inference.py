"""Embeds batches of token ids on a Dask cluster. It needs `pip install distributed`."""

import argparse

import numpy as np
from distributed import Client, WorkerPlugin, get_worker

import staged

SHAPE = 4, 16


class Embedder(WorkerPlugin):
    """A function and its weights, which stay on every worker. Each compiles for its own machine.

    `Client.scatter` would not do: Dask drops the copies that no task is using at the moment.
    """

    name = "embedder"

    def __init__(self, model):
        self.function = staged.compile(model.apply, precision="float16")
        self.weights = staged.freeze(model.params)


def embed(client, model, batches):
    """Only the batches travel with the tasks."""
    client.register_plugin(Embedder(model))
    tasks = [client.submit(embed_batch, batch, pure=False) for batch in batches]
    return np.concatenate(client.gather(tasks))


def embed_batch(ids):
    embedder = get_worker().plugins[Embedder.name]
    return embedder.function(embedder.weights, ids, np.ones_like(ids)).mean(axis=1)


def cache_info(dask_worker):
    return dask_worker.plugins[Embedder.name].function.cache_info()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheduler", nargs="?", help="its address; two local workers by default")
    address = parser.parse_args().scheduler
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(address) if address else Client(**local) as client:
        batches = np.random.default_rng(0).integers(1000, 9000, (12, *SHAPE), np.int32)
        embeddings = embed(client, staged.models.load("minilm"), batches)
        print(f"{len(embeddings)} embeddings of {embeddings.shape[1]} numbers")
        for info in client.run(cache_info).values():
            print(info)


if __name__ == "__main__":
    main()
