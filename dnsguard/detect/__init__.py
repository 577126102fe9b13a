"""Detection: turn scored windows into incidents, by comparing probabilities with secret draws."""
