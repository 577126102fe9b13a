"""Captured packets to DNS messages."""
