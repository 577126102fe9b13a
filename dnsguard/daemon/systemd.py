"""Reports the service's status to systemd, as sd_notify(3) does."""

import os
import socket
from contextlib import suppress


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            path = "\0" + address[1:] if address.startswith("@") else address
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, path)
