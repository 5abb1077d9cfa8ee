"""What is asked for, and of which model. Nothing here imports torch, so a front end can refuse a mistake at once."""
