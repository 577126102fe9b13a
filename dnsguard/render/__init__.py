"""What people read: tables, summaries and the HTML report."""
