"""Dense, grouped and weight-gradient GEMMs."""
