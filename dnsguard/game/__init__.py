"""The classification game of Petrova et al., and its solvers. Nothing here knows of DNS.

Discovering Imperfectly Observable Adversarial Actions using Anomaly Detection.
"""
