"""`qgemm.training`, and the examples."""
