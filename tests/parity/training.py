"""A ring of training slices in this process, and the same training by transformers and peft."""

import asyncio
import json
import random
from dataclasses import asdict
from itertools import pairwise

import torch
from transformers import AutoConfig

from baton_contract import worker_pb2 as pb
from baton_contract.training import Finishing
from baton_worker.engine.backend import Progress
from baton_worker.training import finishing
from baton_worker.training.loading import load
from baton_worker.training.service import MAX_GRADIENT_NORM, TrainingService
from tests.parity.proof import load_request

IGNORED = -100


def random_examples(lengths, seed=0):
    """As in a chat, runs of tokens count and runs do not."""
    generator = random.Random(seed)
    return [
        pb.Example(
            tokens=generator.choices(range(256), k=length),
            counted=bytes(index == 1 or index // 4 % 3 > 0 for index in range(length)),
        )
        for length in lengths
    ]


async def _at_once(work, *arguments):
    await asyncio.sleep(0)
    return work(*arguments)


class TrainingRing:
    """The slices of one model, cut before each layer in `cuts`. Each has a lane."""

    def __init__(self, folder, cuts=(), device="cpu", *, rank=4, seed=7, context_tokens=160):
        self.folder, self.layer_count = folder, AutoConfig.from_pretrained(folder).get_text_config().num_hidden_layers
        self.learners, self.services, self.progress = [], [], Progress()
        for first, end in pairwise([0, *cuts, self.layer_count]):
            request = load_request(folder, range(first, end), self.layer_count, device, context_tokens)
            request.training.CopyFrom(pb.Training(rank=rank, seed=seed))
            self.learners.append(load(request, self.progress))
            self.services.append(TrainingService(self.learners[-1], request, _at_once))
        self.on_frame = lambda sender, step: None

    def play(self, scene):
        """Runs `scene` in an epoch of its own."""

        async def main():
            inboxes, greetings = [asyncio.Queue() for _ in self.services], asyncio.Queue()

            def writer(index):
                async def write(frame):
                    if not frame.payload:
                        greetings.put_nowait(index)
                        return
                    self.on_frame(index, pb.TrainingStep.FromString(frame.payload))
                    assert index or not frame.backward
                    inboxes[(index - 1 if frame.backward else index + 1) % len(inboxes)].put_nowait(frame.payload)

                return write

            async with asyncio.TaskGroup() as tasks:
                opening = pb.Frame(epoch=1, lanes=len(inboxes))
                self.epochs = [
                    tasks.create_task(service.run_epoch(opening, inboxes[index], writer(index)))
                    for index, service in enumerate(self.services)
                ]
                for _ in inboxes:
                    await greetings.get()
                result = await scene()
                for epoch in self.epochs:
                    epoch.cancel()
            return result

        return asyncio.run(main())

    async def ask(self, examples, learning_rate=0.0, evaluate=False):
        """The reply's last event."""
        events = asyncio.LifoQueue()
        train = pb.Train(examples=examples, learning_rate=learning_rate, evaluate=evaluate)
        await self.services[0].answer(pb.GenerateRequest(question=pb.Question(train=train)), events.put)
        return events.get_nowait()

    def train(self, *arguments, **keywords):
        event = self.play(lambda: self.ask(*arguments, **keywords))
        assert event.HasField("response"), event
        return event.response.trained

    def save(self, folder):
        folder.mkdir()
        for learner in self.learners:
            learner.save(folder)
        return folder

    def restore(self, folder):
        for learner in self.learners:
            learner.restore(folder)

    def finish(self, checkpoint, output):
        output.mkdir()
        files = sorted(path.name for path in self.folder.iterdir())
        order = Finishing(str(checkpoint), self.layer_count, str(self.folder), files, str(self.folder), str(output))
        finished = json.loads(finishing.run([], json.dumps(asdict(order)).encode(), lambda *_: None))
        assert sorted(finished["files"]) == sorted(path.name for path in output.iterdir())
        return output

    @property
    def trainables(self):
        return [each for learner in self.learners for each in learner._optimiser._trainables]

    def weights(self):
        return {each.name: each.weight.detach().cpu().clone() for each in self.trainables if not each.follows}

    def gradients(self):
        """The last step's, as they were clipped."""
        return {each.name: each.gradient.cpu() for each in self.trainables if not each.follows}


def padded(examples):
    """The arguments with which transformers computes the loss."""
    longest = max(len(example.tokens) for example in examples)

    def rows(values, filler):
        return torch.tensor([values(example) + [filler] * (longest - len(example.tokens)) for example in examples])

    def labels(example):
        return [token if counts else IGNORED for token, counts in zip(example.tokens, example.counted, strict=True)]

    return {
        "input_ids": rows(lambda example: list(example.tokens), 0),
        "attention_mask": rows(lambda example: [1] * len(example.tokens), 0),
        "labels": rows(labels, IGNORED),
        "use_cache": False,
    }


def backpropagate(model, examples):
    """Gives the loss and the gradients' norm, and leaves them clipped."""
    model.zero_grad()
    loss = model(**padded(examples)).loss
    loss.backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM).item()


def largest_share(found, expected):
    """The largest error in any tensor, as a share of that tensor's largest value. Not a number counts as infinite.

    Some gradients are zero but for rounding, such as a key's bias's, so a tensor is taken to be not far below the rest.
    """
    assert found.keys() == expected.keys()
    floor = max(each.abs().max() for each in expected.values()) / 100
    shares = [(found[name] - each).abs().max() / each.abs().max().clamp(min=floor) for name, each in expected.items()]
    return torch.stack(shares).nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
