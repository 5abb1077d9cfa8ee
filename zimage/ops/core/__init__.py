"""How an op is declared, tried and launched."""
