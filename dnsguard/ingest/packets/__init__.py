"""Extracts DNS messages from captured packets."""
