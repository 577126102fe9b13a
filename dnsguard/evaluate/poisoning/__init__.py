"""Simulate attackers who poison the model's training data, over weeks of synthetic days."""
