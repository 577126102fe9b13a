"""Rerun the experiments of Petrova et al. and Weerasinghe et al., beside the published results."""
