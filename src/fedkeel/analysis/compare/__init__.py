"""`fk.compare`: many runs of one problem, and what they show at equal budgets."""
