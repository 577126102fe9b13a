"""Bytes to query batches: captures, logs and dnstap, from files and live."""
