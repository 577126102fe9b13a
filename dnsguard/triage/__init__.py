"""The analyst's tools: verdicts, explanations, block lists, sensor checks and erasure."""
