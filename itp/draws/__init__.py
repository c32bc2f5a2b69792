"""Draws for multiple imputation, from a sequence of Bayesian regressions that is fitted to the table."""
