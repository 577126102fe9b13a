"""The daily work around the detector: verdicts, explanations, retention and forgetting."""
