"""ComfyUI's dynamic VRAM, without the server that turns it on by default for an NVIDIA card."""

from collections.abc import Callable

from comfy_aimdo import control


def turn_on() -> Callable[[], None]:
    """Returns the clean-up that the server runs after each node."""
    # The modules below look for the native library as they are imported, so it is loaded first.
    has_library = control.init(nvml_pressure=True)
    from comfy import memory_management, model_management, model_patcher, model_prefetch
    from comfy_aimdo import model_vbar

    if not (has_library and control.init_device(0)):
        raise SystemExit("comfy-aimdo does not work on this machine")
    memory_management.aimdo_enabled = True
    model_patcher.CoreModelPatcher = model_patcher.ModelPatcherDynamic

    def after_node() -> None:
        model_management.reset_cast_buffers()
        model_prefetch.cleanup_prefetch_queues()
        model_vbar.vbars_reset_watermark_limits()

    return after_node
