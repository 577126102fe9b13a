"""Connects many sensors to one detector through NATS JetStream.

The modules that talk to NATS need the optional `fleet` extra.
"""
