"""Trains a small GPT-2 from a config with Hugging Face's Trainer, whose own arguments it takes."""

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class PrintsSteps(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        print("step", args.process_index, state.global_step + 1, flush=True)


[arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
config = GPT2Config(
    vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
config.attn_pdrop = 0.0  # which the simulated GPU cannot compute
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (256, 8))]
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts, callbacks=[PrintsSteps()]).train()
