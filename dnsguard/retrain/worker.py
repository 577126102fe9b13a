"""`python -m dnsguard.retrain.worker STATE CONFIG_JSON SECONDS` is one retrain."""

import os
import sys
from contextlib import closing
from pathlib import Path

from dnsguard.config import parse_config
from dnsguard.errors import InputError
from dnsguard.retrain.promotion import retrain
from dnsguard.store import Store

if __name__ == "__main__":
    os.nice(19)
    try:
        with closing(Store(Path(sys.argv[1]), editable=True)) as store:
            retrain(store, parse_config(sys.argv[2], "the worker"), int(sys.argv[3]))
    except InputError as error:
        sys.exit(str(error))
