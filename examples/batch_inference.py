"""Embeds batches of token ids on a Dask cluster. It needs `pip install distributed`."""

import argparse

import numpy as np
from distributed import Client

import staged

SHAPE = 4, 16


def embed(client, model, batches):
    """Only the batches travel with the tasks. Each worker compiles once, for its own machine."""
    function = staged.compile(model.apply, precision="float16")
    function, weights = client.scatter(
        [function, staged.freeze(model.params)], broadcast=True, hash=False
    )
    tasks = [client.submit(mean_pooled, function, weights, batch) for batch in batches]
    return np.concatenate(client.gather(tasks)), function


def mean_pooled(function, weights, ids):
    return function(weights, ids, np.ones_like(ids)).mean(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheduler", nargs="?", help="its address; two local workers by default")
    address = parser.parse_args().scheduler
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(address) if address else Client(**local) as client:
        batches = np.random.default_rng(0).integers(1000, 9000, (12, *SHAPE), np.int32)
        embeddings, function = embed(client, staged.models.load("minilm"), batches)
        print(f"{len(embeddings)} embeddings of {embeddings.shape[1]} numbers")
        for worker in client.nthreads():
            info = client.submit(lambda f: f.cache_info(), function, workers=worker, pure=False)
            print(info.result())


if __name__ == "__main__":
    main()
