"""Implements `dnsguard run`: the pipeline on live traffic, with storage, retrains and metrics."""
