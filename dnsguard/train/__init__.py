"""Train the next model from stored windows: learn baselines, solve the game and calibrate."""
