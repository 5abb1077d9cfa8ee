"""`zimage stop`"""

from zimage.cli.warm import client
from zimage.notices import tell


def stop() -> None:
    stopped = client.ask("stop")
    tell(f"stopped {stopped}" if stopped else "no model is being kept warm")
