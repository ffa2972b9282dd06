"""A module for each family of suites. Each makes a `Contest` from a shape."""
