"""The entry point of `dnsguard`: sets up logging, and turns errors into exit statuses."""

import gc
import logging
import os
import sys


def main() -> None:
    """Run the command line. Exit with 2 for bad input, and with 1 for a system error."""
    # The matrices here are small, and idle BLAS threads would spin on the pipeline's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # Collect rarely: imports make many objects but little garbage.
    logging.getLogger("dnsguard").addHandler(logging.StreamHandler())
    logging.getLogger("dnsguard").setLevel(logging.INFO)

    from dnsguard.cli import app
    from dnsguard.errors import InputError

    try:
        app(prog_name="dnsguard")
    except (InputError, OSError) as error:
        print(f"dnsguard: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # Skip the garbage collection at exit, which would only cost time.


if __name__ == "__main__":
    main()
