"""Loads and saves the models of transformers."""
