"""`--keep-warm`: a background process holds the model, and runs the part of each command that needs it."""
