"""What other programs read: events and their delivery, TSV, and policy zones."""
