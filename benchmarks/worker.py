"""One contender on one workload, in a process of its own.

It prints a line of JSON when it is ready, and another for each number of seconds that it reads.
"""

import itertools
import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.workloads import RACE_EPOCHS, RACE_SCHEDULE, WORKLOADS, Workload
from dlscratch import load_mnist
from dlscratch.layers import Dropout

Job = Callable[[], Any]

_BATCHES = 30
_INFERENCE_PIECES = (100, 500, 2000)


def training_job(contender: Contender, workload: Workload) -> tuple[Job, Any]:
    """Return the job, and the change that one step makes to the scores, to check it by."""
    x, t = workload.data(_BATCHES * workload.batch)
    net = workload.network()
    dropouts = [layer for layer in net.layers.values() if isinstance(layer, Dropout)]
    for layer in dropouts:  # masks differ between libraries, so the check goes without
        layer.dropout_ratio = 0.0
    model = contender.model(net, workload)
    batches = list(map(model.prepare, np.split(x, _BATCHES), np.split(t, _BATCHES)))
    before = model.predict(batches[1][0]).copy()
    model.step(*batches[0], workload.lr)
    change = model.predict(batches[1][0]) - before

    if dropouts:
        model = contender.model(workload.network(), workload)
    endless = itertools.cycle(batches)

    def job() -> None:
        for _ in range(contender.burst):
            model.step(*next(endless), workload.lr)
        model.wait()

    return job, change


def inference_job(contender: Contender, workload: Workload) -> tuple[Job, Any]:
    """Each contender gets the piece size that suits it best."""
    x, t = workload.data(workload.batch)

    def job_with(piece: int) -> Job:
        model = contender.model(workload.network(), workload)
        count = len(x) // piece
        pieces = [
            model.prepare(*pair)[0]
            for pair in zip(np.split(x, count), np.split(t, count), strict=True)
        ]
        return lambda: np.concatenate([model.predict(images) for images in pieces])

    job = min(map(job_with, _INFERENCE_PIECES), key=lambda job: min(timed(job, 0, at_least=3)))
    return job, job()[::100]


def race(contender: Contender, workload: Workload) -> float:
    """Load MNIST, train by the fixed recipe, and return the test accuracy."""
    (x, t), (x_test, t_test) = load_mnist(flatten=False)
    model = contender.model(workload.network(), workload)
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(x)) for _ in range(RACE_EPOCHS)]
    batches = np.concatenate(orders).reshape(-1, workload.batch)
    for step, picked in enumerate(batches):
        lr = workload.lr * RACE_SCHEDULE(step / len(batches))
        model.step(*model.prepare(x[picked], t[picked]), lr)
    pieces = map(model.prepare, np.split(x_test, 100), np.split(t_test, 100))
    scores = np.concatenate([model.predict(images) for images, _ in pieces])
    return float(np.mean(scores.argmax(axis=1) == t_test))


def timed(job: Job, seconds: float, at_least: int = 2) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < end:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return times


def reply(**fields: Any) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    print(json.dumps(fields | {"megabytes": megabytes}), flush=True)


def main(workload_name: str, contender_name: str) -> None:
    workload, contender = WORKLOADS[workload_name], CONTENDERS[contender_name]
    if workload.kind == "race":
        return reply(accuracy=race(contender, workload))
    start = time.perf_counter()
    job, result = (training_job if workload.kind == "step" else inference_job)(contender, workload)
    job()
    setup = time.perf_counter() - start
    timed(job, 0.5)
    reply(setup=setup, result=result.tolist())
    for line in sys.stdin:
        job()  # refills the caches that the other contenders emptied
        reply(times=[seconds / contender.burst for seconds in timed(job, float(line))])


if __name__ == "__main__":
    main(*sys.argv[1:])
