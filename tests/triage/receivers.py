"""Real receivers of events, on loopback."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.lab import stop, wait_for

RSYSLOGD = shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin")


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
        yield lambda: [
            line.split(None, 2) for line in (folder / "received").read_text().splitlines()
        ]
    finally:
        stop(process)
