"""Runs a training script, whose ranks stand still for good once they have reported step 13."""

import json
import runpy
import signal
import sys


def report(line, **options):
    print(line, **options)
    while json.loads(line)["step"] == 13:
        signal.pause()


del sys.argv[0]
runpy.run_path(sys.argv[0], {"print": report}, "__main__")
