"""Checkpoints as their own libraries save them, each compared with what that library makes of it."""

import json

import pytest
import transformers

from slimgate.core import InputError
from slimgate.core.config.recipe import ModelConfig
from slimgate.core.models.source import locate_teacher
from tests.texts import save_embedder, save_text_model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("saved_as", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_an_embedder_on_a_decoder_is_no_language_model(saved_as, tmp_path):
    save_embedder(tmp_path, "qwen3", head_dim=16)
    edit_json(tmp_path / "config.json", architectures=[saved_as])
    assert locate_teacher(ModelConfig(id=str(tmp_path))).architecture.task == "text-embedding"


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        (transformers.FineGrainedFP8Config().to_dict(), "fp8"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
    ],
)
def test_a_quantized_checkpoint_is_refused_by_name(settings, method, tmp_path):
    save_text_model(tmp_path, "llama")
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=f"that {method} has quantized"):
        locate_teacher(ModelConfig(id=str(tmp_path)))
