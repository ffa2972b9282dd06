"""Device functions between codes and values."""
