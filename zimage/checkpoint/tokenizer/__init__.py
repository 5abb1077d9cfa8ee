"""Turns prompts into token ids."""
