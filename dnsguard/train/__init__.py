"""Stored windows to the next model: baselines, the game and calibration."""
