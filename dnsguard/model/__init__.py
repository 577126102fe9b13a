"""The model: what it is made of, the thresholds that follow from it, and what it lets leak."""
