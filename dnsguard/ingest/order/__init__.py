"""Putting the rows of all sources in order of time, with each query counted once."""
