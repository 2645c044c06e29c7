import signal
import sys

from benchmarks.targets.gpu.command import main

for number in signal.SIGTERM, signal.SIGHUP:  # They end the run as Ctrl-C does.
    if signal.getsignal(number) is signal.SIG_DFL:
        signal.signal(number, signal.default_int_handler)
sys.exit(main())
