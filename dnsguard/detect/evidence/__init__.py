"""The evidence of incidents."""
