"""Timing and memory helpers that the benchmarks share."""

import json
import resource
import subprocess
import sys
import time


def best_of(repeats, function):
    """The shortest time of several calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux counts in KiB


def in_fresh_process(case, *arguments):
    """Runs `case(*arguments)` of this script in a new interpreter, and returns its result."""
    command = [sys.executable, sys.argv[0], json.dumps([case.__name__, arguments])]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def run(main):
    """Runs `main`, or the one case that `in_fresh_process` asked for."""
    if len(sys.argv) == 1:
        main()
    else:
        name, arguments = json.loads(sys.argv[1])
        print(json.dumps(main.__globals__[name](*arguments)))
