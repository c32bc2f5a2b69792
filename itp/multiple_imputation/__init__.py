"""The public side of multiple imputation: `impute_multiple`, its diagnostics and report, and `pool`."""
