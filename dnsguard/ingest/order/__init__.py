"""Put the rows of all sources in time order, and count each query only once."""
