"""`qgemm.nn`."""
