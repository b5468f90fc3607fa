"""The analyses: arrays in, a result out."""
