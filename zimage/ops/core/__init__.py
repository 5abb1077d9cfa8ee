"""How an op is declared, tested and launched."""
