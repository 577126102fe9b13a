"""Bytes to query batches: captures, logs and the live ring."""
