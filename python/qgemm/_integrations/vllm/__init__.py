"""The vLLM plugin. vLLM calls `register` in each of its processes, and only that imports it."""

import logging
import os
import re

# The plugin leans on the layout of these releases' layers, and `.ci/vllm` has passed on each.
RELEASES = ("0.26", "0.36")

log = logging.getLogger("vllm.qgemm")  # under vLLM's logger, whose handler prints it


def register() -> None:
    """Offer qgemm's kernels to vLLM. It must not start CUDA, as vLLM may yet fork its workers."""
    if os.environ.get("QGEMM_VLLM") == "0":
        log.info("qgemm leaves every layer to vLLM: QGEMM_VLLM is 0.")
        return
    if reason := _obstacle():  # until vLLM has set up its logging, only warnings are printed
        log.warning("qgemm leaves every layer to vLLM: %s.", reason)
        return
    try:
        from qgemm._integrations.vllm import selectors
    except (ImportError, AttributeError) as error:  # a fork, under a release's number
        log.warning("qgemm leaves every layer to vLLM: it is not the release it names (%s).", error)
        return
    selectors.join()


def _obstacle() -> str | None:
    from vllm import __version__
    from vllm.platforms import current_platform

    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", __version__)
    if release is None or release[1] not in RELEASES:
        return f"it knows vLLM {', '.join(RELEASES)}, and this is {__version__}"
    if not current_platform.is_cuda():
        return "vLLM does not run on NVIDIA cards here"
    return None
