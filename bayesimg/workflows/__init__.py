"""One function for each command: images or files in, a result and files out."""
