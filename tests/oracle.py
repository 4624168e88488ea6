"""What transformers itself answers, in float32."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Oracle:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def prompt(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def greedy(self, prompt, max_tokens, **options):
        """The ids that follow the prompt's, with the one that ended them."""
        ids = torch.tensor([prompt])
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens, **options
        )
        return output[0, len(prompt) :].tolist()

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def reply(self, messages, max_tokens):
        return self.text(self.greedy(self.prompt(messages), max_tokens))

    @torch.no_grad()
    def logprobs(self, prompt, answer):
        """[answer tokens, vocabulary]"""
        return self.model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
