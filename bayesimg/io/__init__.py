"""Images, text files and output directories."""
