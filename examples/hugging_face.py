"""A Hugging Face model as a workload. It is built from a config, so nothing is downloaded.

Run it with `trainmark run examples/hugging_face.py --param attention=eager,sdpa`.
"""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from trainmark.api import AdamW, Part, Workload


class Llama(Workload):
    """A small Llama from transformers learns to predict the next token."""

    unit = "tokens"
    default_batch = 8

    def build(self):
        width, layers, self.length = self.pick(full=(1024, 16, 1024), small=(256, 4, 128), tiny=(32, 2, 16))
        self.config = LlamaConfig(
            vocab_size=self.pick(full=32_000, small=4_000, tiny=100),
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=self.param("depth", layers),
            num_attention_heads=8,
            use_cache=False,
        )
        attention = self.param("attention", "sdpa")
        model = AutoModelForCausalLM.from_config(self.config, attn_implementation=attention)
        self.model = Part(model, AdamW(lr=3e-4), clip_norm=1.0)

    def batches(self):
        return [torch.randint(self.config.vocab_size, (self.batch, self.length)) for _ in range(8)]

    def step(self, batch, trainer):
        trainer.update(self.model, self.model(input_ids=batch, labels=batch).loss)
        return batch.numel()
