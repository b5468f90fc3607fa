"""Regional means of maps and series."""
