"""The experiments of both papers, each with our figures beside theirs."""
