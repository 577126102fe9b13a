"""Attackers who try to teach the model, over weeks of days made from one real one."""
