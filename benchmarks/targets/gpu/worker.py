"""The child process, which alone loads the driver. It runs the cases that it is sent."""

import faulthandler
import gc
import sys
import time
import traceback
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.targets.gpu.records import Status
from benchmarks.targets.gpu.trial import Trial, summary


def _run(pipe, case, platform, device, limits, deadline):
    def send(kind, content):
        if kind == "step":
            now = time.monotonic()
            limit = min(now + case.timeout, deadline)
            # Shows where it hangs, and ends this process even if the parent has been killed.
            faulthandler.dump_traceback_later(max(limit - now, 0.01), exit=True)
            content = content, limit
        pipe.send((kind, content))

    send("step", "preparing the inputs")
    try:
        case.run(Trial(platform, device, case.options, limits, send), *case.arguments)
        ending = None, ""
    except Exception as error:
        traceback.print_exc()
        ending = Status.ERROR, summary(error)
    gc.collect()  # Frees the case's device memory.
    faulthandler.cancel_dump_traceback_later()
    send("end", ending)


def serve(pipe):
    faulthandler.enable()
    np.seterr(all="ignore")  # References overflow and divide by zero on purpose.
    while request := pipe.recv():
        _run(pipe, *request)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
