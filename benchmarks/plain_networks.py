"""Training, writing and encoding as transformers' tutorials do them, in float32."""

from copy import deepcopy

import numpy as np
import torch
from timing import cold, compare


def pair_loss(network, tokenizer, prompts, targets):
    batch = tokenizer(prompts, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return network(**batch).loss


def descend(network, loss, examples, size, rate):
    """One pass of AdamW over shuffled batches, where `loss` takes their row numbers."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW([w for w in network.parameters() if w.requires_grad], rate)
    for rows in torch.randperm(examples).split(size):
        loss(rows.tolist()).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_writer(model, prompts, targets, like, stacks=("encoder", "decoder"), dropout=False):
    """A trained copy of a T5 model, with the settings of the estimator `like`."""
    network, tokenizer = deepcopy(model[0]).requires_grad_(False).train(dropout), model[1]
    for stack in stacks:
        network.get_submodule(stack).block[-like.layers :].requires_grad_(True)

    def loss(rows):
        return pair_loss(network, tokenizer, [prompts[i] for i in rows], [targets[i] for i in rows])

    descend(network, loss, len(prompts), like.batch_size, like.learning_rate)
    return network.eval(), tokenizer


def compare_fits(call, given, ours, plain, prompts, targets):
    """Time two calls that each return a writer, and give their losses on pairs that neither saw."""

    def losses(*writers):
        with torch.no_grad():
            found = [pair_loss(*writer, prompts, targets) for writer in writers]
        return "held-out loss {:.2f} and {:.2f}".format(*found)

    compare(call, given, cold(ours), {"AdamW on shuffled batches": plain}, losses, warm_up=False)


def generate(model, prompts, max_new_tokens, size=64):
    (network, tokenizer), texts = model, []
    for at in range(0, len(prompts), size):
        batch = tokenizer(prompts[at : at + size], padding=True, return_tensors="pt")
        lines = network.generate(**batch, max_new_tokens=max_new_tokens, do_sample=False)
        texts += tokenizer.batch_decode(
            lines, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    return [text.strip() for text in texts]


def encode(model, texts):
    """Each distinct text's unit vector, from batches sorted by length."""
    (network, tokenizer), distinct, found = model, sorted(set(texts), key=lambda t: (len(t), t)), []
    for at in range(0, len(distinct), 32):
        batch = tokenizer(distinct[at : at + 32], padding=True, return_tensors="pt")
        with torch.no_grad():
            sums = (network(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        found.append(torch.nn.functional.normalize(sums).numpy())
    return dict(zip(distinct, np.concatenate(found), strict=True))
