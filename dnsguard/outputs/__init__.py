"""What people and other programs read: events, tables, the model's summary and metrics."""
