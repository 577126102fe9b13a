"""Run one retrain as a process: `python -m dnsguard.train.worker STATE CONFIG_JSON SECONDS`."""

import os
import sys
from pathlib import Path

from dnsguard.config import parse_config
from dnsguard.core.times import DAY_SECONDS
from dnsguard.errors import InputError
from dnsguard.store.store import Store
from dnsguard.train.promotion import retrain

if __name__ == "__main__":
    os.nice(19)
    try:
        with Store(Path(sys.argv[1]), access="edit") as store:
            config, now = parse_config(sys.argv[2], "the worker"), int(sys.argv[3])
            # History dated more than a day ahead came from a wrong clock, and is ignored.
            retrain(store, config, now, until=now + DAY_SECONDS)
    except InputError as error:
        sys.exit(str(error))
