"""Importing this does once what most commands do at their start."""

import importlib

from dnsguard import jit

for module in (
    *("cli", "cli.reading", "ingest.packets.pcap", "ingest.logs.lines", "train.promotion"),
    *("train.recording", "triage.explain", "triage.erase", "game.ocsvm", "config.yaml_document"),
):
    importlib.import_module(f"dnsguard.{module}")
jit.load_all()
