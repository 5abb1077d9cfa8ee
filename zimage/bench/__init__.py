"""What `zimage bench` measures."""
