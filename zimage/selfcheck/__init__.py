"""What `zimage check` runs: it tries a card on the user's own weights, and reports what it finds."""
