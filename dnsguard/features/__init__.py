"""Feature extraction: turns batches of queries into windows and totals by domain and client."""
