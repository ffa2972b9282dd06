"""The MoE layer and its routing."""
