"""Trains an adapter with transformers and peft in float32, and prints its tokens, each step's seconds and its peak."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from tests.memory import resident_bytes


def encode(tokenizer, messages):
    tokens = tokenizer.apply_chat_template(messages)["input_ids"]
    prompt = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
    return {"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}


def main(folder, data, rank, steps, examples_at_once):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    examples = [encode(tokenizer, json.loads(line)["messages"]) for line in Path(data).read_text().splitlines()]
    counted = sum(label != -100 for example in examples for label in example["labels"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser, pad, seconds = torch.optim.AdamW(weights, 3e-4, fused=True), DataCollatorForSeq2Seq(tokenizer), []
    for _ in range(steps):
        began_s = time.perf_counter()
        for first in range(0, len(examples), examples_at_once):
            batch = pad(examples[first : first + examples_at_once])
            model(**batch, use_cache=False, num_items_in_batch=counted).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        seconds.append(time.perf_counter() - began_s)
    tokens = [len(example["input_ids"]) for example in examples]
    print(json.dumps({"tokens": tokens, "seconds": seconds, "peak_bytes": resident_bytes(os.getpid())}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
