"""ComfyUI's graph. It is read by following its wires back from the saved picture."""
