"""SmolLM2's safetensors as an 8-bit GGUF file, without the PyTorch that llama.cpp's converter needs."""

import json

import gguf
import numpy as np

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def convert(source, target):
    config = json.loads((source / "config.json").read_text())
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, source)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(source / "model.safetensors"):
        # llama.cpp orders the rows of rotary embeddings in pairs, and Hugging Face in halves.
        if groups := heads if "q_proj" in name else key_heads if "k_proj" in name else 0:
            tensor = tensor.reshape(groups, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        gguf_name, q8 = names.get_name(name, try_suffixes=(".weight",)), gguf.GGMLQuantizationType.Q8_0
        if tensor.ndim == 1:
            writer.add_tensor(gguf_name, tensor)
        else:
            writer.add_tensor(gguf_name, gguf.quantize(tensor, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, source):
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(vocabulary))]
    )
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def _tensors(path):
    raw = path.read_bytes()
    data_start = 8 + int.from_bytes(raw[:8], "little")
    for name, entry in json.loads(raw[8:data_start]).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16"
            start, end = entry["data_offsets"]
            halves = np.frombuffer(raw, "<u2", (end - start) // 2, data_start + start)
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])
