"""A real llama.cpp server on a free loopback port, serving a small Llama that the test made."""

import json
import socket
import subprocess
import time

import httpx


def write_gguf(folder, file):
    """The same fp32 weights, byte-level vocabulary and chat template, in llama.cpp's format."""
    import gguf
    from safetensors.numpy import load_file
    from transformers import AutoTokenizer

    config, tokenizer = json.loads((folder / "config.json").read_bytes()), AutoTokenizer.from_pretrained(folder)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])

    kinds = [gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.USER_DEFINED] * (len(tokenizer) - 256)
    kinds[tokenizer.eos_token_id] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types(kinds)
    writer.add_token_merges(["Ā Ā"])  # llama.cpp wants one merge; this is of two NUL bytes
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring rows, and transformers halves
            weight = (
                weight.reshape(-1, 2, config["head_dim"] // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


class LlamaServer:
    def __init__(self, model_file, *flags):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.root = f"http://127.0.0.1:{port}"
        self.command = ["llama-server", "-m", model_file, "--host", "127.0.0.1", "--port", str(port), "-t", "1", *flags]
        self.log = model_file.with_name(f"server-{port}.log")
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if httpx.get(f"{self.root}/health", trust_env=False).is_success:
                    return
            except httpx.TransportError:
                pass
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"llama-server did not start:\n{self.log.read_text(errors='replace')[-3000:]}")

    def kill(self):
        self.process.kill()
        self.process.wait()
