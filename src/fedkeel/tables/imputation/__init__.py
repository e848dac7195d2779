"""Multiple imputation by chained equations, whose models and values only the sites know."""
