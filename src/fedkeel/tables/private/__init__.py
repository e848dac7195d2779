"""Differentially private fits and descriptions."""
