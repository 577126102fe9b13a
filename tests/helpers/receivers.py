"""Real receivers of events, on loopback."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.helpers.lab import stop, wait_for

RSYSLOGD = shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin")
UNPACKED = Path(sys.prefix, "unpacked")  # Debian's packages that scripts/setup does not install.
SYSLOG_NG = shutil.which("syslog-ng", path=UNPACKED / "usr" / "sbin")


@contextmanager
def webhook(port, statuses=()):
    """It gives the requests that it accepted, and answers first with `statuses`."""
    accepted, statuses = [], list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status := statuses.pop(0) if statuses else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            if status == 204:
                accepted.append((self.path, self.headers["Authorization"], event))

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield accepted
        finally:
            server.shutdown()


@contextmanager
def rsyslog(folder, port):
    (folder / "rsyslog.conf").write_text(f"""
        module(load="imtcp") input(type="imtcp" address="127.0.0.1" port="{port}")
        module(load="imudp") input(type="imudp" address="127.0.0.1" port="{port}")
        module(load="imuxsock" SysSock.Use="off") input(type="imuxsock" Socket="{folder}/socket")
        template(name="plain" type="string" string="%programname% %pri-text% %msg%\\n")
        action(type="omfile" file="{folder}/received" template="plain")
    """)
    (folder / "received").touch()
    process = subprocess.Popen(
        [RSYSLOGD, "-n", "-f", folder / "rsyslog.conf", "-i", folder / "pid"]
    )
    try:
        wait_for((folder / "pid").exists)
        yield partial(_received, folder)
    finally:
        stop(process)


@contextmanager
def syslog_ng(folder, source):
    (folder / "syslog-ng.conf").write_text(f"""@version: 3.38
        options {{ use-dns(no); }};
        log {{
            source {{ {source}; }};
            destination {{
                file("{folder}/received" template("$PROGRAM $FACILITY.$LEVEL $MSG\\n"));
            }};
        }};
    """)
    (folder / "received").touch()
    libraries = UNPACKED / "usr" / "lib" / "syslog-ng"
    (modules,) = {path.parent for path in libraries.glob("*/libafsocket.so")}
    process = subprocess.Popen(
        [
            *(SYSLOG_NG, "--foreground", "--stderr", "--no-caps", "--module-path", modules),
            *("--cfgfile", folder / "syslog-ng.conf", "--persist-file", folder / "persist"),
            *("--pidfile", folder / "pid", "--control", folder / "control"),
        ],
        env={"LD_LIBRARY_PATH": ":".join(map(str, [libraries, *UNPACKED.glob("**/*-linux-gnu*")]))},
    )
    try:
        wait_for((folder / "pid").exists)
        yield partial(_received, folder)
    finally:
        stop(process)


def _received(folder):
    """The program, the priority and the text of each whole line."""
    return [line.split(None, 2) for line in (folder / "received").read_text().split("\n")[:-1]]
