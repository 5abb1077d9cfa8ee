"""How ComfyUI reads a prompt for Z-Image."""


def unescaped(prompt: str) -> str:
    """It reads weights such as (cat:1.3) as plain words, but still drops the backslash before a bracket."""
    return prompt.replace("\\(", "(").replace("\\)", ")")
