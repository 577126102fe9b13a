"""`python -m dnsguard.retrain.worker STATE CONFIG_JSON SECONDS` is one retrain."""

import os
import sys
from pathlib import Path

from dnsguard.config import parse_config
from dnsguard.errors import InputError
from dnsguard.records import DAY_SECONDS
from dnsguard.retrain.promotion import retrain
from dnsguard.store import Store

if __name__ == "__main__":
    os.nice(19)
    try:
        with Store(Path(sys.argv[1]), access="edit") as store:
            config, now = parse_config(sys.argv[2], "the worker"), int(sys.argv[3])
            retrain(store, config, now, until=now + DAY_SECONDS)  # Later hours had a wrong clock.
    except InputError as error:
        sys.exit(str(error))
