"""Matrix products, on two main loops that share their epilogues."""
