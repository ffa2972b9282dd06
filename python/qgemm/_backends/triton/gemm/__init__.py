"""Dense, grouped, sparse and weight-gradient GEMMs."""
