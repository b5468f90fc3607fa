"""The commands: each reads, calls one analysis and writes."""
