"""`python -m dnsguard.retrain.worker STATE CONFIG_JSON` prints the next model's file."""

import os
import sys
from pathlib import Path

from dnsguard.config import parse_config
from dnsguard.retrain.learn import learn
from dnsguard.store import Store

if __name__ == "__main__":
    os.nice(19)
    learn(Store(Path(sys.argv[1])), parse_config(sys.argv[2], "the worker")).save(sys.stdout.buffer)
