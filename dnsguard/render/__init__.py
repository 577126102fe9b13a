"""Output for people: tables, summaries and the HTML report."""
