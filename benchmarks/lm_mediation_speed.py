"""Mediation in a language model

Indirect effects of gpt2's 9,984 neurons, in float32 and in log-odds. The subject is the second token, so only one token is shared. nnsight 0.8.1 runs an evenly spread sample of 208 neurons in one batch, with logits for the last position only, and its time is scaled to ours; the target is 4x. Part of the gain comes from sending matrix products through oneDNN, since PyTorch's default library is slow on AMD processors. The screen, `method="gradient"`, approximates all the effects in one backward pass.

Under 2x: a few sets for `joint_effects` are little more than the two unpatched passes. `top_units` ranks every score, so as to break ties and skip NaN, and `unusable_pairs` also aligns the words; their plain versions do neither.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import Timing, compare, gap, measure, row, same, section

MODEL, LAYERS, WIDTH, ANSWERS = "openai-community/gpt2", 13, 768, [" is", " are"]
PEER = ["nnsight==0.8.1", "torch==2.13.0"]
MIDDLING, SETS = "The key near the cabinets", (8, 200)
# Each prompt, and the step between the neurons that we time on it.
CASES = {
    "The key": 1,
    MIDDLING: 3,
    "The key that the old man left on the table": 6,
}
SAMPLE = [(layer, neuron) for layer in range(LAYERS) for neuron in range(0, WIDTH, 48)]


def encode(tokenizer, prompt):
    prompts = tokenizer([prompt, prompt.replace("key", "keys")], return_tensors="pt")["input_ids"]
    return prompts, [ids[0] for ids in tokenizer(ANSWERS)["input_ids"]]


def neuron_layers(network):
    return [network.transformer.wte, *(block.mlp for block in network.transformer.h)]


def with_nnsight(model, prompt, gates):
    """One trace for the two prompts, and one for a batch with a row for each set of neurons."""
    (prompts, (old, new)), layers = encode(model.tokenizer, prompt), neuron_layers(model)
    options = {"use_cache": False, "logits_to_keep": 1}
    with model.trace(prompts, **options):
        donor = torch.stack([layer.output[1, 1] for layer in layers]).save()
        before = model.output.logits[0, -1].save()
    with model.trace(prompts[:1].repeat(len(gates), 1), **options):
        for layer, gate, values in zip(layers, torch.tensor(gates).unbind(1), donor, strict=True):
            layer.output[:, 1] = torch.where(gate, values, layer.output[:, 1])
        after = model.output.logits[:, -1, [old, new]].save()
    return (after[:, 1] - after[:, 0] - (before[new] - before[old])).tolist()


def random_sets(count):
    return np.random.default_rng(count).random((count, LAYERS, WIDTH)) < 0.05


def peer():
    from nnsight import TransformersModel

    model = TransformersModel(MODEL, task="text-generation", dispatch=True)
    singles = np.zeros((len(SAMPLE), LAYERS, WIDTH), bool)
    singles[range(len(SAMPLE)), *zip(*SAMPLE, strict=True)] = True
    with_nnsight(model, "The key", singles[:4])
    jobs = [(prompt, singles) for prompt in CASES] + [(MIDDLING, random_sets(n)) for n in SETS]
    return [measure(partial(with_nnsight, model, *job), warm_up=False) for job in jobs]


def pair(prompt):
    return prompt, prompt.replace("key", "keys"), *ANSWERS


def effects(model):
    from peers import run_peer

    from causalnb import joint_effects, mediation_effects

    theirs = (Timing(*timing) for timing in run_peer(PEER, Path(__file__), "peer"))
    mediation_effects(model, [pair("The key")], method="gradient")
    for prompt, step in CASES.items():
        units, other = np.tile(np.arange(WIDTH) % step == 0, (LAYERS, 1)), next(theirs)
        ours = partial(mediation_effects, model, [pair(prompt)])
        mine = measure(partial(ours, units=units), warm_up=False)
        timings = {"`mediation_effects`": (mine, units.sum())}
        if prompt == MIDDLING:
            timings["the screen"] = measure(partial(ours, method="gradient")), units.size
        for name, (timing, count) in timings.items():
            sampled = [timing.result.log_indirect[0][unit] for unit in SAMPLE]
            given = f"{len(prompt.split())} tokens, {count:,} neurons"
            scaled = other.scaled(count / len(SAMPLE))
            row(name, given, timing, "nnsight", scaled, gap(sampled, other.result))
    for count, other in zip(SETS, theirs, strict=True):
        mine = measure(partial(joint_effects, model, [pair(MIDDLING)], random_sets(count)))
        accuracy = gap(np.ravel(mine.result), other.result)
        row("`joint_effects`", f"{count} sets of neurons", mine, "nnsight", other, accuracy)


def plain_unusable(tokenizer, pairs):
    def usable(prompt, changed, *answers):
        texts = [prompt, changed, *(prompt + answer for answer in answers)]
        old, new, *answered = tokenizer(texts)["input_ids"]
        return len(old) == len(new) and all(ids[: len(old)] == old for ids in answered)

    return [place for place, texts in enumerate(pairs) if not usable(*texts)]


def preparation(model):
    from causalnb import top_units, unusable_pairs

    for count in (20, 2000):
        scores = np.random.default_rng(count).normal(size=(count // 10, LAYERS, WIDTH))
        cut = WIDTH - round(0.05 * WIDTH)
        plain = {"NumPy's sort": lambda s=scores, cut=cut: s >= np.sort(s)[..., cut, None]}
        compare("`top_units`", f"{scores.size:,} scores", partial(top_units, scores), plain)
        pairs = [
            (f"Box {n} by the key", f"Box {n} by the {'keys' if n % 4 else 'zithers'}", *ANSWERS)
            for n in range(count)
        ]
        plain = {"a loop on the tokenizer": partial(plain_unusable, model[1], pairs)}
        compare(
            "`unusable_pairs`",
            f"{count:,} pairs",
            partial(unusable_pairs, model, pairs),
            plain,
            same,
        )


if __name__ == "__main__":
    with torch.no_grad():
        if sys.argv[1:]:
            print(json.dumps(peer()))
        else:
            network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            gpt2 = network, transformers.AutoTokenizer.from_pretrained(MODEL)
            section(__doc__)
            effects(gpt2)
            preparation(gpt2)
