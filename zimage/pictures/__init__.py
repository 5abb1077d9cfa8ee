"""Picture files: reading them, their metadata, and saving them. Nothing here imports torch."""
