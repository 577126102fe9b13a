"""Windows to incidents: secret draws against the model's probabilities."""
