"""The state directory: the secret, a SQLite database, the models and the checkpoint."""
