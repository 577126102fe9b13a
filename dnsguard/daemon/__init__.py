"""`dnsguard run`: the pipeline on live traffic, with its storage, retrains and metrics."""
