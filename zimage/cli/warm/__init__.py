"""`--keep-warm`: a background process holds the model, and runs each `generate` command that can use it."""
