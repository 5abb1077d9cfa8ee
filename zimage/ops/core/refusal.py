"""How a call gives way to its op's reference."""


class Refusal(Exception):
    """Raised by a launcher, before it writes anything, for a call that its kernel does not take."""
