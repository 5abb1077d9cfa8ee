"""The three networks, as lists of op calls: no I/O and no device checks. Each works on one picture or prompt."""
