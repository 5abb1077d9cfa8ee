"""Puts the node into ComfyUI's `custom_nodes`. It only imports zimage, so upgrading zimage upgrades the node."""

from pathlib import Path

from zimage import files
from zimage.errors import InputError

FOLDER = "zimage_node"
LOADER = '''"""Written by `zimage comfyui install`. Delete this folder to remove the node."""

try:
    import zimage
except ImportError:
    import sys

    raise ImportError(f"zimage is not installed for {sys.executable}, which runs ComfyUI; install it there") from None

from zimage.hosts.comfyui.node import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
'''
WORKFLOW = Path(__file__).with_name("workflow.json")


def install(comfyui: Path) -> Path:
    """Returns the node's folder. A file in it that the user has changed is never replaced."""
    # The portable build for Windows has ComfyUI's own folder inside it.
    candidates = [comfyui / "custom_nodes", comfyui / "ComfyUI/custom_nodes"]
    if comfyui.name == "custom_nodes":
        candidates.append(comfyui)
    custom_nodes = next((each for each in candidates if each.is_dir()), None)
    if custom_nodes is None:
        raise InputError(f"{comfyui} has no custom_nodes folder; name the folder that ComfyUI is in")
    folder = custom_nodes / FOLDER
    loader, workflow = folder / "__init__.py", folder / "example_workflows/Z-Image Turbo on zimage.json"
    with files.writing(folder):
        if loader.exists() and loader.read_bytes() != LOADER.encode():
            raise InputError(f"{loader} is not as zimage writes it, and would be replaced; move or delete it")
        workflow.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(loader, LOADER.encode())
        if not workflow.exists():
            files.write_atomically(workflow, WORKFLOW.read_bytes())
    return folder
