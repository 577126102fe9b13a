"""A red team on files: attackers, rival detectors, and the comparison. Nothing is ever sent."""
