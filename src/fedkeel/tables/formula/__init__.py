"""Formulas: their syntax, their terms, and the columns that each term makes."""
