"""Global tractography between two regions."""
