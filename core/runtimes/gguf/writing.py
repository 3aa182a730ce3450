"""Write the file, one tensor at a time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import quiet
from slimgate.core.config.recipe import Precision
from slimgate.core.data.tokens import Tokenization
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.model_file import GgufFile
from slimgate.core.runtimes.gguf import families
from slimgate.core.runtimes.gguf.formats import as_bytes
from slimgate.core.runtimes.gguf.vocabulary import write_tokenizer
from slimgate.core.runtimes.grids import Grid


@dataclass(frozen=True)
class _Tensor:
    values: torch.Tensor
    grid: Grid | None = None  # It is stored in place of the values.
    order: torch.Tensor | None = None  # The rows are written in this order.

    @property
    def type_name(self) -> str:
        if self.grid:
            return str(self.grid.gguf_type)
        return "BF16" if self.values.dtype == torch.bfloat16 else "F32"

    def content(self) -> np.ndarray:
        rows = as_bytes(self.grid) if self.grid else self.values.detach().contiguous().view(torch.uint8).numpy()
        if self.order is None:
            return rows
        return rows.reshape(len(self.order), -1)[self.order.numpy()]


@quiet()
def write_gguf(bundle: Bundle, precision: Precision, grids: Mapping[str, Grid]) -> Bundle:
    """`grids` are by module. Other matrices are stored as the model holds them, in fp32 or bf16."""
    import gguf

    model: Any = bundle.model.model
    if why := families.why_unwritable(model):
        raise InputError(f"{why}. Use workload.runtime=onnxruntime.")
    assert isinstance(bundle.spec.preprocessing, Tokenization)
    writer = gguf.GGUFWriter((file := GgufFile()).path, families.ARCHITECTURES[model.config.model_type])
    tensors = {name: _Tensor(values.float()) for name, values in families.describe(writer, model).items()}
    tensors |= _weights(model, grids)
    write_tokenizer(writer, bundle.spec.preprocessing, model.config)

    weights_by_type: Counter[str] = Counter()
    for name, tensor in tensors.items():
        kind, shape = gguf.GGMLQuantizationType[tensor.type_name], tensor.values.shape
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), kind)
        weights_by_type[tensor.type_name] += shape.numel()
    commonest = max(weights_by_type, key=weights_by_type.__getitem__)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if commonest == "F32" else f"MOSTLY_{commonest}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(tensor.content())
    writer.close()
    return Bundle(bundle.model, bundle.spec, precision=precision, gguf=file)


def _weights(model: Any, grids: Mapping[str, Grid]) -> dict[str, _Tensor]:
    """Gives the model's tensors under llama.cpp's names."""
    import gguf

    config = model.config
    architecture = {name: x for x, name in gguf.MODEL_ARCH_NAMES.items()}[families.ARCHITECTURES[config.model_type]]
    names, tensors = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}
    for name, values in model.named_parameters(remove_duplicate=False):
        layer, _, part = name.rpartition(".")
        grid = grids.get(f"model.{layer}") if part == "weight" else None
        stored = families.adapted_vector(config, name, values) if values.ndim == 1 else values
        tensors[f"{names[layer]}.{part}"] = _Tensor(stored, grid, families.order_of_rows(config, name, len(values)))

    head, embedding = tensors["output.weight"], tensors["token_embd.weight"]
    if head.values is embedding.values and head.grid is embedding.grid:  # llama.cpp then ties the two.
        del tensors["output.weight"]
    return tensors
