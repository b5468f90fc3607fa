"""Linear models with autoregressive noise or a between-subject variance."""
