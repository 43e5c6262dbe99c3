"""Counterfactual texts

SmolLM2-135M-Instruct in float32. The plain version reads the observed text in one pass, recovers its Gumbel noise from the top down, and adds that to the logits inside `generate`. The two draw different noise, so accuracy is the share of tokens that each keeps from the observed texts. The rows beside plain sampling, which does less, show a separate target: at most 1.3 times its time, a ratio of 0.77x or more.

All rows are under 2x. Each token needs one pass of the same network on both sides, and that pass, which reads all its weights from memory, is nearly all of the time.
"""

from functools import partial

import torch
from timing import measure, row, section

from causalnb import counterfactual_text, counterfactual_texts
from causalnb.language.decoding import load_writer

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40
PEOPLE = """pilot baker nurse judge farmer teacher doctor driver king queen boy girl man woman cook
child guard"""


def write(model, prompts, **options):
    inputs = model.tokenizer(prompts, return_tensors="pt")
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return model.network.generate(**inputs, **lengths, **options)[:, -TOKENS:]


@torch.no_grad()
def plain(model, old, tokens, new):
    prompts = model.tokenizer(old, return_tensors="pt")["input_ids"]
    whole = torch.cat([prompts, tokens[:, :-1]], 1)
    logits = model.network(whole, logits_to_keep=TOKENS).logits.log_softmax(-1)
    top = -(-torch.rand(*tokens.shape, 1).log()).log()
    below = -torch.logaddexp(-top, -logits + (-torch.rand_like(logits).log()).log())
    noise = iter((below.scatter(2, tokens[..., None], top) - logits).unbind(1))
    luck = [lambda _, scores: scores + next(noise)]
    return model.tokenizer.batch_decode(write(model, new, do_sample=False, logits_processor=luck))


def kept(model, texts, observed):
    pairs = zip(model.tokenizer(texts)["input_ids"], observed.tolist(), strict=True)
    return sum(a == b for pair in pairs for a, b in zip(*pair, strict=False)) / observed.numel()


def one(model, old, said, new):
    return [counterfactual_text(model, old[0], said[0], new[0], ended=False)]


if __name__ == "__main__":
    torch.manual_seed(0)
    model = load_writer(MODEL, "cpu", torch.float32)
    prompts = [f"The {who} walked down to the harbour, and saw that" for who in PEOPLE.split()]
    one(model, prompts, [" it was late"], prompts[1:])
    section(__doc__)
    many = partial(counterfactual_texts, ended=False)
    for name, ours, count in [("counterfactual_text", one, 1), ("counterfactual_texts", many, 16)]:
        old, new = prompts[:count], prompts[1 : count + 1]
        sampled = measure(partial(write, model, old, do_sample=True, top_k=0), warm_up=False)
        said = model.tokenizer.batch_decode(sampled.result, skip_special_tokens=True)
        mine = measure(partial(ours, model, old, said, new), warm_up=False)
        theirs = measure(partial(plain, model, old, sampled.result, new), warm_up=False)
        shares = [kept(model, each.result, sampled.result) for each in (mine, theirs)]
        case = f"`{name}`", f"{count} of {TOKENS} tokens", mine
        row(*case, "plain", theirs, "tokens kept: {:.0%} and {:.0%}".format(*shares))
        row(*case, "sampling with `generate`", sampled, "")
