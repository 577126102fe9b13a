"""Parse captures, logs and dnstap, from files or live sources, into batches of queries."""
