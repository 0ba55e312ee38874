"""Similarity of meaning, from a sentence-embedding model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

BATCH = 16
LONGEST_PIECE = 512


class Embedder:
    """The mean of a model's last hidden states. A long text is read in pieces, so that all of it counts."""

    def __init__(self, folder: Path, device: str = "auto") -> None:
        self.device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = (
            AutoModel.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, use_kernels=False
            )
            .to(self.device)
            .eval()
        )
        window = getattr(self.model.config, "max_position_embeddings", LONGEST_PIECE)
        self.piece = min(LONGEST_PIECE, window, self.tokenizer.model_max_length)

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        encoded = self.tokenizer(
            [text or " " for text in texts], truncation=True, max_length=self.piece, return_overflowing_tokens=True
        )
        pieces, owners = encoded["input_ids"], torch.tensor(encoded["overflow_to_sample_mapping"])
        sums = []
        for start in range(0, len(pieces), BATCH):
            batch = [torch.tensor(piece, dtype=torch.long) for piece in pieces[start : start + BATCH]]
            ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(self.device)
            mask = (torch.arange(ids.shape[1]) < torch.tensor([len(piece) for piece in batch])[:, None]).to(self.device)
            states = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state  # [pieces, tokens, width]
            sums.append((states * mask[..., None]).sum(1).cpu())
        vectors = torch.zeros(len(texts), sums[0].shape[1]).index_add(0, owners, torch.cat(sums))
        vectors = torch.nn.functional.normalize(vectors.double())
        return (vectors @ vectors.T).numpy()
