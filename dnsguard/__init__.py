"""dnsguard catches data leaving through DNS, and states how much can still leak."""

__version__ = "0.3.0"
