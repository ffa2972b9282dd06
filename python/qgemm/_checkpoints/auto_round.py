"""`quant_method: "auto-round"`: GPTQ's or AWQ's tensors, with settings for single layers."""

from typing import Any

from qgemm._checkpoints import awq, gptq
from qgemm._checkpoints.reader import Reader, require

METHODS = ("auto-round", "intel/auto-round")

_AS_GPTQ, _AS_AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
_AS_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")


def read(config: dict[str, Any]) -> Reader:
    require(config, "data_type", None, "int")
    # Early releases name a kernel in place of the packing.
    key = "packing_format" if "packing_format" in config else "backend"
    require(config, key, None, "auto", _AS_GPTQ, _AS_AWQ, *_AS_GPTQ_V2)
    settings = {"Linear": config}
    for name, changes in (config.get("extra_config") or {}).items():
        if changes.get("bits", 0) < 16:
            is_pattern = not set(name).isdisjoint("*+?[(^$\\")
            settings[f"re:.*(?:{name})" if is_pattern else name] = config | changes
    targets = {}
    for target, each in settings.items():
        within = "" if each is config else f"extra_config.{target}."
        require(each, "bits", 4, *[8] * (config.get(key) != _AS_AWQ), within=within)
        targets[target] = gptq.scheme(each, within)
    if config.get(key) == _AS_AWQ:
        return awq.AwqReader(targets)
    return gptq.GptqReader(targets, less_one=config.get(key) not in _AS_GPTQ_V2)
