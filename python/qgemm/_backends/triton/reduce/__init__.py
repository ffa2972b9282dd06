"""The fused reduction."""
