"""Dynamic causal modelling of fMRI."""
