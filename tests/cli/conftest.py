import json

import pytest


@pytest.fixture
def plan(zimage):
    """Returns what `generate` would draw with these flags."""

    def run(*flags):
        result = zimage("generate", "--model", "demo", "--dry-run", "--json", *flags)
        assert result.code == 0, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    return run
