"""Weight gradients: GEMMs whose groups lie along K."""
