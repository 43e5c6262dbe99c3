"""Constrained generation

gpt2 in float32, with 10 beams, 32 new tokens and two sets of words. The peer is transformers 4.56.2, the last release with a constrained search. Accuracy is the share of texts that meet both sets as whole words. Plain beams are `generate` with no constraints, and show a separate target: at most 1.25 times their time, a ratio of 0.8x or more.

The target of 6 times the peer is missed on most sets of 50 members, and met with 100. The peer's time grows with the sets, and ours hardly does: most of it is the model's own matrix products, which alone take more than a sixth of the peer's time on the common words. That also keeps the smallest sets under 2x.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path

import transformers
from timing import Timing, measure, row, section

MODEL, BEAMS, TOKENS = "openai-community/gpt2", 10, 32
PROMPTS = ["The match was called off", "She missed the last train home"]
WEATHER = """rain snow wind storm fog frost hail heat cold ice flood mud thunder lightning sleet gale
drizzle mist drought cloud sun shower breeze blizzard hurricane tornado smoke dust dew chill damp
puddle tide wave surge gust haze smog monsoon cyclone downpour squall thaw freeze warmth darkness
avalanche landslide humidity weather"""
PEOPLE = """driver referee coach doctor nurse teacher farmer pilot sailor guard judge mayor police
crowd player neighbour stranger child mother father sister brother friend manager worker student
soldier officer baker cook waiter singer writer painter lawyer banker clerk tourist visitor owner
captain engineer mechanic porter conductor passenger cousin uncle aunt boss"""
RARE_WEATHER = """cloudburst whiteout thunderclap hailstone snowdrift heatwave sandstorm waterspout
mudslide rockfall thunderstorm downpour drizzle squall sleet typhoon cyclone monsoon whirlwind
permafrost icicles slush frostbite sunstroke overcast mugginess windchill crosswind headwind
turbulence flooding wildfires tremors aftershock eruption subsidence sinkhole riptide undertow
deluge tempest nor'easter sirocco mistral hoarfrost rainstorm snowfall floodwater fogbank
smokescreen"""
RARE_PEOPLE = """groundskeeper linesman goalkeeper physiotherapist stationmaster signalman
ticketholder paramedic midwife pharmacist veterinarian locksmith plumber electrician bricklayer
carpenter stonemason fishmonger greengrocer shopkeeper innkeeper bartender sommelier receptionist
librarian archivist headmistress caretaker chauffeur cabbie ferryman lifeguard beekeeper shepherdess
gamekeeper lumberjack upholsterer seamstress watchmaker optician radiographer anaesthetist solicitor
magistrate bailiff auctioneer bookmaker cellist trombonist choreographer"""
SETS, RARE = [WEATHER.split(), PEOPLE.split()], [RARE_WEATHER.split(), RARE_PEOPLE.split()]
CAPITALS = [[word.upper() for word in words] for words in RARE]
PHRASES = [
    [f"{lead} {word}" for word in words] for lead, words in zip(["heavy", "the"], RARE, strict=True)
]
LONG = " ".join(f"Team {n} won on day {n + 1}." for n in range(24)) + f" {PROMPTS[0]}"
FIRST = PROMPTS[:1]
CASES = {
    "5 common words a set": (FIRST, [words[:5] for words in SETS]),
    "50 common words": (FIRST, SETS),
    "50 rare words": (FIRST, RARE),
    "50 rare words in capitals": (FIRST, CAPITALS),
    "50 phrases": (FIRST, PHRASES),
    "100 rare words": (FIRST, [[*words, *map(str.title, words)] for words in RARE]),
    "50 common words, a prompt of 173 tokens": ([LONG], SETS),
    "50 common words, 4 prompts": ([*PROMPTS, "We stayed in", "The road shut"], SETS),
}


def load():
    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return network, tokenizer


def beam_search(model, prompts, sets):
    network, tokenizer = model
    forced = [tokenizer([f" {word}" for word in words])["input_ids"] for words in sets]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    options = {"force_words_ids": forced} if sets else {}
    tokens = network.generate(**inputs, num_beams=BEAMS, max_new_tokens=TOKENS, **options)
    new = tokens[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(new, skip_special_tokens=True)


def met(texts, sets):
    found = [all(re.search(rf"\b({'|'.join(words)})\b", text) for words in sets) for text in texts]
    return f"{sum(found) / len(found):.0%}"


def main():
    from peers import run_peer

    from causalnb import generate_constrained

    olds = run_peer(["transformers==4.56.2", "torch==2.13.0"], Path(__file__), "peer")
    model = load()
    ours = partial(generate_constrained, model, num_beams=BEAMS, max_new_tokens=TOKENS)
    ours(FIRST, [], max_new_tokens=2)
    section(__doc__)
    for (name, (prompts, sets)), old in zip(CASES.items(), olds, strict=True):
        mine, old = measure(partial(ours, prompts, sets), warm_up=False), Timing(*old)
        case = "`generate_constrained`", name, mine
        row(*case, "transformers 4", old, f"{met(mine.result, sets)} and {met(old.result, sets)}")
        if sets is SETS:
            plain = measure(partial(beam_search, model, prompts, []), warm_up=False)
            row(*case, "plain beams", plain, "")


if __name__ == "__main__":
    if sys.argv[1:]:
        search = partial(beam_search, load())
        search(FIRST, [])
        print(json.dumps([measure(partial(search, *c), warm_up=False) for c in CASES.values()]))
    else:
        main()
