"""Quantises a matrix and packs it as each publisher does, with no code in common with the readers.

A format is called with a layer's name and weight. It returns the tensors to store, and the weight
that they stand for.
"""

import zlib
from dataclasses import dataclass
from typing import ClassVar

import numpy
import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def packed(fields, bits):
    """Lays each row's fields end to end in int32 words, bit by bit."""
    stream = (fields.to(torch.uint8).numpy()[..., None] >> numpy.arange(bits, dtype="u1")) & 1
    stream = stream.reshape(len(fields), -1)
    stream = numpy.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    data = numpy.ascontiguousarray(numpy.packbits(stream, 1, bitorder="little"))
    return torch.from_numpy(data.view("<i4"))


def named(layer, **tensors):
    return {f"{layer}.{name}": tensor.contiguous() for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Integers:
    bits: int = 4
    group_size: int = 32
    symmetric: bool = False
    act_order: bool = False  # Each layer gets an order of its own.

    def quantized(self, layer, weight):
        """Returns the codes, scales, zero points, each input's group, and the weight."""
        inputs, top = weight.shape[1], (1 << self.bits) - 1
        index = torch.arange(inputs) // (self.group_size if self.group_size > 0 else inputs)
        if self.act_order:
            rng = torch.Generator().manual_seed(zlib.crc32(layer.encode()))
            index = index[torch.randperm(inputs, generator=rng)]
        groups = [weight[:, index == n] for n in range(index.max() + 1)]
        low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
        high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
        width = 2 * torch.maximum(high, -low) if self.symmetric else high - low
        scales = (width / top).half()
        zeros = torch.full_like(low, (top + 1) / 2) if self.symmetric else (-low / scales).round()
        zeros = zeros.clamp(0, top)
        codes = (weight / scales[:, index] + zeros[:, index]).round().clamp(0, top)
        return codes, scales, zeros, index.int(), (codes - zeros[:, index]) * scales[:, index]


@dataclass(frozen=True)
class Gptq(Integers):
    version: str = "gptq"

    @property
    def settings(self):
        return {
            "quant_method": "gptq",
            "bits": self.bits,
            "group_size": self.group_size,
            "sym": self.symmetric,
            "desc_act": self.act_order,
            "checkpoint_format": self.version,
        }

    def __call__(self, layer, weight):
        codes, scales, zeros, index, exact = self.quantized(layer, weight)
        words = packed(zeros.T, self.bits)
        if self.version == "gptq" and self.bits == 3:
            words = packed((zeros.T - 1) % 8, 3)
        elif self.version == "gptq":
            words -= packed(torch.ones(1, 32 // self.bits), self.bits)
        stored = {"qweight": packed(codes, self.bits).T, "qzeros": words, "scales": scales.T}
        return named(layer, **stored, g_idx=index, bias=torch.zeros(len(weight)).half()), exact


@dataclass(frozen=True)
class Awq(Integers):
    version: str = "GEMM"

    @property
    def settings(self):
        sizes = {"bits": self.bits, "group_size": self.group_size}
        return {"quant_method": "awq", "version": self.version, "zero_point": True, **sizes}

    def __call__(self, layer, weight):
        codes, scales, zeros, _, exact = self.quantized(layer, weight)
        if self.version == "gemv":
            padding = 0, -scales.shape[1] % max(8, 1024 // self.group_size)
            scales, zeros = (torch.nn.functional.pad(each, padding) for each in (scales, zeros))
        else:
            order = torch.arange(len(weight)).view(-1, 4, 2).transpose(1, 2).flatten()
            codes, scales, zeros = codes[order].T, scales.T, zeros[order].T
        return named(layer, qweight=packed(codes, 4), qzeros=packed(zeros, 4), scales=scales), exact


def compressed_settings(layout, **groups):
    """`groups` has the targets and the settings of the weights for each group."""
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
        "config_groups": {
            name: {"targets": targets, "weights": weights, "input_activations": None}
            for name, (targets, weights) in groups.items()
        },
    }


@dataclass(frozen=True)
class PackQuantized(Integers):
    @property
    def weights(self):
        return {
            "type": "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
            "strategy": "group" if self.group_size > 0 else "channel",
            "group_size": self.group_size if self.group_size > 0 else None,
            "actorder": "group" if self.act_order else None,
        }

    @property
    def settings(self):
        return compressed_settings("pack-quantized", group_0=(["Linear"], self.weights))

    def __call__(self, layer, weight):
        codes, scales, zeros, index, exact = self.quantized(layer, weight)
        stored = {"weight_packed": packed(codes, self.bits), "weight_scale": scales}
        stored |= {} if self.symmetric else {"weight_zero_point": packed(zeros.T, self.bits).T}
        stored |= {"weight_g_idx": index} if self.act_order else {}
        return named(layer, **stored, weight_shape=torch.tensor(weight.shape)), exact


def fp4(weight, scales):
    """Returns the bytes of the nearest FP4 codes, and the weight that they stand for."""
    scales = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    sizes = torch.bucketize((weight / scales).abs(), (FP4[1:] + FP4[:-1]) / 2)
    exact = FP4[sizes].copysign(weight) * scales
    return packed(sizes + 8 * (weight < 0), 4).view(torch.uint8), exact


def largest(weight, group):
    return weight.unflatten(1, (-1, group)).abs().amax(-1)


def modelopt_settings(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **others}


def quark_settings(**weight):
    return {
        "quant_method": "quark",
        "export": {"weight_format": "real_quantized", "kv_cache_group": []},
        "global_quant_config": {"weight": weight, "input_tensors": None},
        "layer_quant_config": {},
    }


@dataclass(frozen=True)
class Mxfp4:
    publisher: str

    @property
    def settings(self):
        weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
        return {
            "compressed": compressed_settings("mxfp4-pack-quantized", g=(["Linear"], weights)),
            "modelopt": modelopt_settings("MXFP4"),
            "quark": quark_settings(
                dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0"
            ),
        }[self.publisher]

    def __call__(self, layer, weight):
        exponents = (largest(weight, 32) / 6).log2().ceil()
        pairs, exact = fp4(weight, 2**exponents)
        stored = {"weight_packed" if self.publisher == "compressed" else "weight": pairs}
        return named(layer, **stored, weight_scale=(exponents + 127).to(torch.uint8)), exact


class GptOss:
    """It quantises whole stacks of experts, which floats store as [experts, inputs, outputs]."""

    settings: ClassVar = {"quant_method": "mxfp4"}

    def __call__(self, layer, stack):
        experts, _, outputs = stack.shape
        stored, exact = Mxfp4("quark")("all", stack.mT.flatten(0, 1))
        return {
            f"{layer}_blocks": stored["all.weight"].view(experts, outputs, -1, 16),
            f"{layer}_scales": stored["all.weight_scale"].view(experts, outputs, -1),
        }, exact.view(experts, outputs, -1).mT.contiguous()


class DeepseekV4:
    """Experts in MXFP4, and the rest in FP8 with a power of two for each block."""

    settings: ClassVar = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    settings |= {"weight_block_size": [128, 128]}

    def __call__(self, layer, weight):
        if ".experts." in layer:
            stored, exact = Mxfp4("quark")("all", weight)
            values = stored["all.weight"].view(torch.int8)
            scales = stored["all.weight_scale"].view(torch.float8_e8m0fnu)
        else:
            scales = 2.0 ** torch.randint(-8, -5, [-(-size // 128) for size in weight.shape])
            each = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
            values = (weight / each).to(torch.float8_e4m3fn)
            exact, scales = values.float() * each, scales.to(torch.float8_e8m0fnu)
        return named(layer, weight=values, scale=scales), exact


@dataclass(frozen=True)
class Nvfp4:
    publisher: str

    @property
    def weights(self):
        return {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}

    @property
    def settings(self):
        if self.publisher == "modelopt":
            return modelopt_settings("NVFP4", kv_cache_scheme={"type": "float", "num_bits": 8})
        return compressed_settings("nvfp4-pack-quantized", g=(["Linear"], self.weights))

    def __call__(self, layer, weight):
        second = weight.abs().max() / (6 * 448)
        scales = (largest(weight, 16) / 6 / second).to(torch.float8_e4m3fn)
        if self.publisher == "modelopt":
            pairs, exact = fp4(weight, scales.float() * second)
            stored = {"weight": pairs, "weight_scale_2": second, "input_scale": torch.tensor(0.1)}
        else:
            pairs, exact = fp4(weight, scales.float() / (1 / second))
            stored = {"weight_packed": pairs, "weight_global_scale": 1 / second[None]}
        return named(layer, **stored, weight_scale=scales), exact


@dataclass(frozen=True, eq=False)
class Fp8:
    """FP8 with a scale for each `block`, in which 0 stands for a whole dimension."""

    settings: dict
    block: tuple[int, int] = (0, 0)
    shape: tuple[int, ...] | None = None  # in which the scales are stored
    name: str = "weight_scale"
    exponents: bool = False

    def __call__(self, layer, weight):
        down, across = (size or whole for size, whole in zip(self.block, weight.shape, strict=True))
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], (down, across), ceil_mode=True)
        stored = scales = scales[0] / 448
        if self.exponents:
            stored = (scales.log2().ceil() + 127).to(torch.uint8)
            scales = 2.0 ** (stored.int() - 127)
        each = torch.kron(scales, torch.ones(down, across))[: len(weight), : weight.shape[1]]
        values = (weight / each).to(torch.float8_e4m3fn)
        stored = stored if self.shape is None else stored.reshape(self.shape)
        return named(layer, weight=values, **{self.name: stored}), values.float() * each


@dataclass(frozen=True, eq=False)
class Mixed:
    """Gives a layer the first format whose key is part of its name. None leaves it in floats."""

    settings: dict
    formats: dict

    def __call__(self, layer, weight):
        own = next(own for part, own in self.formats.items() if part in layer)
        return own(layer, weight) if own else (named(layer, weight=weight), weight)
