"""Forks writers that SIGKILL ends at a seeded random step of their disk thread."""

import itertools
import os
import random
import signal
import sys
import threading
from pathlib import Path

from captures.synthetic_traffic import open_writer, traffic


def write_until_killed(folder, number):
    steps, armed = itertools.count(random.Random(number).randrange(6000), -1), threading.Event()

    def count_down(frame, event, argument):
        if armed.is_set() and next(steps) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(count_down)
    writer = open_writer(folder / f"capture-{number}")
    with (folder / f"flushed-{number}").open("w", buffering=1) as flushed:
        for seed in itertools.count():
            traffic(str(seed), seed, generated=70).play(writer)
            if seed % 2 == 0:
                writer.seal()
                print(*writer.finished, file=flushed)
                armed.set()


if __name__ == "__main__":
    for number in range(int(sys.argv[2])):
        if not (child := os.fork()):
            write_until_killed(Path(sys.argv[1]), number)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
