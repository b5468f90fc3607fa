"""Mixed-effects group inference."""
