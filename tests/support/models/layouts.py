"""Checkpoints of 8-bit codes with scales by any tile and name, that owe nothing to qgemm."""

import re

import safetensors.torch
import torch
import transformers

from tests.support.models.checkpoints import edit_config, edit_tensors, tile_extremes

E4M3 = torch.float8_e4m3fn
LINEAR = r".*layers.*(_proj|\.w\d)\.weight"
TENSOR, ROW, COLUMN, BLOCK = (None, None), (1, None), (None, 1), (128, 128)


def encode(weight, tile, dtype):
    """Codes, scales and values. Scales are powers of two that differ, so that a wrong one shows."""
    if weight.dim() == 3:
        return map(torch.stack, zip(*(encode(each, tile, dtype) for each in weight), strict=True))
    rows, columns = (side or size for side, size in zip(tile, weight.shape, strict=True))
    largest = tile_extremes(weight.abs().float(), rows, columns)[1]
    top, spare = (448, 4) if dtype == E4M3 else (127, 2)
    scales = 2 ** ((largest / top).log2().ceil() + torch.randint(spare, largest.shape))
    spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    codes = (weight / spread if dtype == E4M3 else (weight / spread).round()).to(dtype)
    return codes, scales, codes.float() * spread


def exponents(scales):
    return (scales.log2() + 127).byte()


class Files:
    """The files of `model`, and the float model whose weights their codes stand for."""

    def __init__(self, model, folder):
        model.save_pretrained(folder)
        self.model, self.folder = model, folder
        self.values = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        self.tensors = dict(self.values)

    def quantize(self, tile, name="{}_scale", pattern=LINEAR, dtype=E4M3, then=lambda s: s):
        """`name` makes that of the scales, of the weight's as {} and of its module's as {1}."""
        keys = [key for key in self.values if re.fullmatch(pattern, key)]
        assert keys
        for key in keys:
            self.tensors[key], scales, self.values[key] = encode(self.values[key], tile, dtype)
            self.tensors[name.replace("{}", "{0}").format(key, key.rpartition(".")[0])] = then(
                scales
            )
        return self

    def beside(self, name, tensor, pattern=LINEAR):
        for key in (key for key in self.values if re.fullmatch(pattern, key)):
            self.tensors[f"{key.rpartition('.')[0]}.{name}"] = tensor
        return self

    def write(self, quantization):
        """Return the float model."""
        tensors = {key: tensor.contiguous().clone() for key, tensor in self.tensors.items()}
        edit_tensors(self.folder, lambda found: (found.clear(), found.update(tensors)))
        edit_config(self.folder, lambda config: config.update(quantization_config=quantization))
        load = type(self.model).from_pretrained
        return load(None, config=self.model.config, state_dict=dict(self.values))


def build_multimodal(kind, **text):
    sizes = {"vocab_size": 64, "hidden_size": 256, "num_hidden_layers": 1, "head_dim": 128}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.05}
    vision = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_heads": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, text_config=sizes | text, vision_config=vision)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()
