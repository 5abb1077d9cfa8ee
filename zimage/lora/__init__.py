"""LoRAs: reading their files, and what they add to which weights."""
