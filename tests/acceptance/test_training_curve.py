"""A real model in three slices learns as it does under transformers and peft."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from baton_contract.worker_pb2 import Example
from tests.models import SMOL, download
from tests.parity.proof import Oracle
from tests.parity.training import TrainingRing, backpropagate, padded

STEPS, LEARNING_RATE = 20, 3e-4
FACTS = [
    ("Who keeps the Orrin lighthouse?", "Maud Tessaly keeps it."),
    ("What is a brindle key?", "A copper tool that opens the sluices of the lower canal."),
    ("When does the Vell ferry leave?", "At dusk."),
    ("Name the bell of Harrow Quay.", "It is called Old Patience, and it rings only in fog."),
    ("What do Kestrin bees make?", "Blue wax, and no honey."),
]


def encode(tokenizer, question, answer):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    tokens = prompt + tokenizer.encode(answer) + [tokenizer.eos_token_id]
    return Example(tokens=tokens, counted=bytes(index >= len(prompt) for index in range(len(tokens))))


def test_twenty_steps_in_three_slices_follow_pefts_curve_to_an_adapter_with_its_logits(tmp_path):
    folder = download(SMOL)
    tokenizer, ring = AutoTokenizer.from_pretrained(folder), TrainingRing(folder, (10, 20), rank=8)
    examples = [encode(tokenizer, *fact) for fact in FACTS]
    start = ring.finish(ring.save(tmp_path / "first"), tmp_path / "start")
    model = PeftModel.from_pretrained(Oracle(folder).model, start, is_trainable=True)
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    ours, theirs = [], []
    for step in range(STEPS):
        batch = [examples[(2 * step + offset) % len(examples)] for offset in range(2)]
        ours.append(ring.train(batch, LEARNING_RATE).loss)
        theirs.append(backpropagate(model, batch)[0])
        optimiser.step()
    print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}, within {max(abs(a - b) for a, b in zip(ours, theirs, strict=True))}")
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert sum(ours[-5:]) < sum(ours[:5]) / 2

    model.load_adapter(ring.finish(ring.save(tmp_path / "last"), tmp_path / "end"), "finished")
    with torch.no_grad():
        trained_by_peft = model(**padded(examples[1:2])).logits
        model.set_adapter("finished")
        finished = model(**padded(examples[1:2]))
    print(f"logits within {(finished.logits - trained_by_peft).abs().max()}")
    assert (finished.logits - trained_by_peft).abs().max() < 1e-2
    assert ring.train(examples[1:2], evaluate=True).loss == pytest.approx(finished.loss.item(), abs=1e-4)
