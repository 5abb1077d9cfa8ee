"""Many pictures from one command: files of prompts, and the folders that they are drawn into."""
