"""The first-level general linear model of fMRI."""
