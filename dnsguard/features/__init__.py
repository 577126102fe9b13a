"""Query batches to windows: domains, the paper's features, the meter and the views' totals."""
