"""The file formats that hold tensors: safetensors, ComfyUI's conventions in it, and GGUF."""
