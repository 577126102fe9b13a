"""Output for other programs: events and their delivery, TSV, and response policy zones."""
