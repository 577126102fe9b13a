"""The information meter, which charges each query the bits that it could carry."""
