"""The detection model: its rules and baselines, and the thresholds and leak bounds they give."""
