"""See which platform vLLM selects. Nothing of CANN is loaded."""

import traceback

from forge_report import Mismatch, check

WANTED = "vllm_ascend.platform.NPUPlatform"


def platform() -> str | None:
    remark = None
    try:
        from vllm.platforms import resolve_current_platform_cls_qualname

        selected = resolve_current_platform_cls_qualname()
    except ImportError as error:
        # From 0.30 on, importing vLLM loads the platform that it has selected, and so torch-npu.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = (frame.f_locals.get("platform_cls_qualname") for frame in frames)
        is_canns = frames[-1].f_globals["__name__"].startswith("torch_npu") and ".so" in str(error)
        if not (is_canns and (selected := next(filter(None, names), None))):
            raise
        remark = "it is selected; loading it needs CANN"
    if selected != WANTED:
        raise Mismatch(f"vLLM selects {selected}, not {WANTED}")
    return remark


if __name__ == "__main__":
    check("platform", platform)
