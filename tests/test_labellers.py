"""Word lists, model labellers, and the cache of their answers."""

import functools
import os
import re
import subprocess
import sys
import threading
import types
from typing import Literal

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from causalnb import InputError, LanguageModelLabeller, WordList, ZeroShotLabeller, label_texts
from causalnb.core.cache import cache_folder
from causalnb.core.devices import inference_dtype
from causalnb.core.identity import identity
from causalnb.core.models import Loaded
from causalnb.core.stand_ins import build_stand_in
from causalnb.worlds.reviews import positive_words, review_world

TEXTS = ["a", "bb", "ccc", "bb"]


@pytest.mark.parametrize(
    "word, text, found",
    [
        ("great", "GREAT!", 1),
        ("great", "greater, ungreat", 0),
        ("won", "I won’t", 0),
        ("don't", "DON’T buy", 1),
        ("manager", "the manager's reply", 1),
        ("well made", "Well\n made", 1),
        ("well made", "well-made", 1),
        ("well made", "It went well. Made in Peru", 0),
        ("a+", "An A+ seller", 1),
        ("a.c", "abc", 0),
        ("straße", "STRASSE", 1),
        ("café", "cafe\u0301 au lait", 1),
        ("好看", "这件很好看啊", 1),
        ("好看", "很好，看看吧", 0),
        ("ok", "质量ＯＫ的", 1),
        ("great", "", 0),
        ("कम", "कमाल है", 0),
        ("कमाल", "यह कमाल है", 1),
    ],
)
def test_a_word_list_matches_whole_words(word, text, found):
    assert WordList([word])(text) == found


@pytest.mark.parametrize("language", ["en", "zh"])
def test_a_word_list_agrees_with_the_review_world(language):
    reviews = review_world(language=language).sample(300)
    labels = label_texts(reviews["text"], WordList(positive_words(language)))
    assert (labels == reviews["listed"]).all()


def counting(answer=len):
    asked = []

    def labeller(text):
        asked.append(text)
        return answer(text)

    return labeller, asked


def test_each_text_is_paid_for_once_and_the_index_is_kept():
    labeller, asked = counting()
    column = pd.Series(TEXTS, index=[7, 7, "x", 1])
    for _ in range(2):
        assert label_texts(column, labeller).equals(column.map(len))
    assert label_texts(["dddd", "a"], labeller).tolist() == [4, 1]
    assert asked == ["a", "bb", "ccc", "dddd"]
    label_texts(["a"], labeller, cache=False)
    assert len(asked) == 5


def test_an_interrupted_run_keeps_what_it_paid_for():
    asked = []

    def labeller(text):
        asked.append(text)
        if len(asked) == 3:
            raise KeyboardInterrupt
        return text.upper()

    with pytest.raises(KeyboardInterrupt):
        label_texts(TEXTS, labeller)
    assert label_texts(TEXTS, labeller).tolist() == ["A", "BB", "CCC", "BB"]
    assert asked == ["a", "bb", "ccc", "ccc"]


def defined(source, **names):
    exec(source, names := {"__name__": "__main__", **names})
    return names["f"]


class Longer:
    def __init__(self, limit):
        self.limit, self.lock = limit, threading.Lock()

    def __call__(self, text):
        return len(text) > self.limit


def by_weights(limit):
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    layer.weight[:], layer.bias[:] = 1, -limit
    return lambda text: (layer(torch.tensor([1.0 * len(text)])) > 0)[0]


def by_array(limit):
    limits = np.full(5000, 1)
    limits[2500] = limit
    return lambda text: len(text) > limits[2500]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda text: len(text) > n,
        lambda n: lambda text, limit=n: len(text) > limit,
        lambda n: defined(f"f = lambda text: len(text) > {n}"),
        lambda n: defined("f = lambda text: any(len(t) > N['n'] for t in [text])", N={"n": n}),
        lambda n: defined(f"g = lambda: {n}\nf = lambda text: len(text) > g()"),
        lambda n: defined(f"class C:\n n = {n}\n @property\n def m(s): return s.n\nf = lambda t: len(t) > C().m"),
        lambda n: functools.partial(lambda limit, text: len(text) > limit, n),
        lambda n: functools.cache(lambda text: len(text) > n),
        lambda n: functools.partial(lambda p, text: bool(p(text)), re.compile("." * (n + 1)).match),
        lambda n: (lambda s: lambda text: len(text) > s["n"])(pd.Series({"n": n})),
        lambda n: Longer(n).__call__,
        lambda n: types.MethodType(lambda self, text: len(text) > n, Longer(0)),
        lambda n: defined(f"class C:\n '{n}'\nf = lambda t: len(t) > int(C.__doc__)"),
        lambda n: defined("f = lambda t: len(t) > L.__args__[0]", L=Literal[n]),
        lambda n: defined("class C:\n a: L\nf = lambda t: len(t) > C.__annotations__['a'].__args__[0]", L=Literal[n]),
        lambda n: defined("def f(t) -> L:\n return len(t) > f.__annotations__['return'].__args__[0]", L=Literal[n]),
        lambda n: (lambda many: lambda text: len(text) > many[-1])([0] * 2000 + [n]),
        Longer,
        by_weights,
        by_array,
    ],
)  # fmt: skip
def test_a_changed_labeller_never_gets_old_answers(make):
    for limit in (1, 2, 1):
        assert label_texts(TEXTS, make(limit)).tolist() == [len(text) > limit for text in TEXTS]


def test_a_prompt_in_a_file_or_the_environment_counts(tmp_path, monkeypatch):
    file = tmp_path / "prompt.txt"
    for prompt in ("old", "new"):
        file.write_text(prompt)
        monkeypatch.setenv("OUR_PROMPT", prompt)
        assert label_texts(["a"], lambda text: file.read_text())[0] == prompt
        assert label_texts(["a"], lambda text: os.environ["OUR_PROMPT"])[0] == prompt


def test_a_prompt_edited_during_a_run_does_not_inherit_its_answers(tmp_path):
    file = tmp_path / "prompt.txt"
    file.write_text("old")

    def labeller(text):
        prompt = file.read_text()
        file.write_text("new")  # as its author might, on seeing the first answers
        return prompt

    assert [label_texts(["a"], labeller)[0] for _ in range(2)] == ["old", "new"]


def test_a_module_that_is_imported_from_a_package_during_the_call_counts(tmp_path, monkeypatch):
    (tmp_path / "our_prompts").mkdir()
    (tmp_path / "our_prompts" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    labeller = defined("def f(text):\n from our_prompts import tone\n return tone.PROMPT")
    for prompt in ("old", "newer"):
        (tmp_path / "our_prompts" / "tone.py").write_text(f"PROMPT = {prompt!r}")
        assert label_texts(["a"], labeller)[0] == prompt
        del sys.modules["our_prompts"], sys.modules["our_prompts.tone"]  # as in a new process


def test_no_text_or_key_is_saved_in_the_clear():
    key = "made-up-key"
    for cache in (True, f"service {key}"):
        label_texts(["private words"], lambda text: len(text + key), cache=cache)
    saved = b"".join(file.read_bytes() for file in cache_folder().iterdir())
    assert saved and key.encode() not in saved and b"private words" not in saved


@pytest.mark.parametrize("kept", [0.01, 0.5])
def test_a_damaged_cache_is_refused_by_name_and_left_alone(kept):
    texts, file = list(map(str, range(400))), cache_folder() / "labels.sqlite"
    label_texts(texts, len)
    file.write_bytes(damaged := file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(InputError, match=r"labels\.sqlite cannot be used"):
        label_texts(texts, len)
    assert file.read_bytes() == damaged


def test_answers_outlive_a_process_but_not_an_edit_to_its_helper(tmp_path):
    (tmp_path / "main.py").write_text(
        "from causalnb import label_texts\n"
        "def f(text):\n import helper\n print('asked')\n return text in helper.WORDS\n"
        "print(label_texts(['a'], f)[0])"
    )
    outputs = []
    for words in ("{'a', 'b', 'c'}", "{'a', 'b', 'c'}", "{'b'}"):
        (tmp_path / "helper.py").write_text(f"WORDS = {words}")
        run = subprocess.run([sys.executable, "-B", tmp_path / "main.py"], capture_output=True)
        outputs.append(run.stdout.decode().split())
    assert outputs == [["asked", "True"], ["True"], ["asked", "False"]]


def test_a_language_model_is_the_same_labeller_in_another_process():
    code = (
        "from causalnb import LanguageModelLabeller as L; from causalnb.core.identity import identity;"
        "print(identity(L('Good?', 'stand-in', device='cpu')))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    fresh = LanguageModelLabeller(
        "Good?", Loaded(*build_stand_in("causal", transformers.AutoModelForCausalLM))
    )
    fresh.model.network.eval().to(inference_dtype(torch.device("cpu")))
    assert printed.strip() == identity(fresh)


def test_what_cannot_be_inspected_is_kept_only_under_a_name():
    numbers = (number for number in range(9))
    with pytest.warns(UserWarning, match="cannot be inspected"):
        assert [label_texts(["a"], lambda text: next(numbers))[0] for _ in range(2)] == [0, 1]
    named = [label_texts(["a"], lambda text: next(numbers), cache=name)[0] for name in "xxy"]
    assert named == [2, 2, 3]


def test_a_batch_labeller_gets_lists():
    sizes = label_texts(TEXTS, lambda batch: np.full(len(batch), len(batch)), batch_size=2)
    assert sizes.tolist() == [2, 2, 1, 2]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: label_texts("text", len), "list or one column"),
        (lambda: label_texts({"id": "text"}, len), "list or one column"),
        (lambda: label_texts(pd.Series(["a", None], ["x", "y"]), len), r"no text \('y'\)"),
        (lambda: label_texts(TEXTS, ["good"]), "callable"),
        (lambda: label_texts(TEXTS, lambda text: None), "answered None for row 0"),
        (lambda: label_texts(TEXTS, lambda text: np.nan), "answered nan"),
        (lambda: label_texts(TEXTS, lambda text: [[1], [1, 2]]), "one finite"),
        (lambda: label_texts(TEXTS, lambda batch: [1], batch_size=2), "as many answers"),
        (lambda: WordList("good"), "list of words"),
        (lambda: WordList(["good", " "]), "not blank"),
        (lambda: ZeroShotLabeller(" ", "stand-in"), "one sentence"),
        (lambda: ZeroShotLabeller("Good.", "stand-in", pool="first"), "Unknown pool"),
        (lambda: ZeroShotLabeller("x" * 9000, "stand-in")("a"), "reads at most"),
        (lambda: LanguageModelLabeller("Good?", "stand-in", examples={"a": "no"}), "True or False"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(InputError, match=message):
        call()


def tiny(task, limit=8192):
    classes = {"causal": "AutoModelForCausalLM", "entailment": "AutoModelForSequenceClassification"}
    network, tokenizer = build_stand_in(task, getattr(transformers, classes[task]))
    tokenizer.model_max_length = limit
    return Loaded(network.eval().requires_grad_(False), tokenizer)


def test_zero_shot_chances_match_one_plain_pass_a_text():
    network, tokenizer = model = tiny("entailment")
    texts = ["Lovely.", "很好看", "Not what I ordered, sadly."]
    logits = [network(**tokenizer(t, "Good.", return_tensors="pt")).logits[0] for t in texts]
    expected = [float(row[:2].softmax(0)[1]) for row in logits]
    assert np.allclose(label_texts(texts, ZeroShotLabeller("Good.", model)), expected, atol=1e-5)


@pytest.mark.parametrize("chat", [False, True])
def test_language_model_chances_match_one_plain_pass_a_text(chat):
    network, tokenizer = model = tiny("causal")
    tokenizer.chat_template = (
        "{% for m in messages %}[{{m.content}}]{% endfor %}>" if chat else None
    )
    texts, expected = ["Lovely.", "", "Not <end> what I ordered."], []
    for text in texts:
        turns = ['"Bad"\nGood? Answer Yes or No.', "No", f'"{text}"\nGood? Answer Yes or No.']
        prompt = "[{}][{}][{}]>".format(*turns) if chat else "\n".join(turns) + "\n"
        ids = tokenizer(prompt, return_tensors="pt", split_special_tokens=True)["input_ids"]
        chances = network(ids).logits[0, -1].softmax(0)[tokenizer.encode("YyNn")]
        expected.append(float(chances[:2].sum() / chances.sum()))
    labeller = LanguageModelLabeller("Good?", model, examples={"Bad": False})
    assert np.allclose(label_texts(texts, labeller), expected, atol=1e-4)


@pytest.mark.parametrize(
    "kind, task", [(ZeroShotLabeller, "entailment"), (LanguageModelLabeller, "causal")]
)
def test_a_long_text_is_read_to_its_end_and_new_weights_or_prompts_count(kind, task):
    model = tiny(task, limit=80 if task == "entailment" else 100)
    parts = [letter * 70 for letter in "abc"]
    labeller = kind("Good?", model)
    each = label_texts(parts, labeller)
    assert np.isclose(labeller("".join(parts)), each.mean(), atol=1e-5)
    assert np.isclose(kind("Good?", model, pool="max")("".join(parts)), each.max(), atol=1e-5)
    assert not np.allclose(label_texts(parts, kind("Poor?", model)), each)
    weights = model.network.get_input_embeddings().weight
    weights[:] = weights.flip(0)  # the same numbers, in another order
    assert not np.allclose(label_texts(parts, labeller), each)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [ZeroShotLabeller, LanguageModelLabeller])
def test_cuda_agrees_with_the_cpu(kind):
    on_cpu, on_cuda = (
        label_texts(TEXTS, kind("Good?", "stand-in", device=d)) for d in ("cpu", "cuda")
    )
    assert np.allclose(on_cpu, on_cuda, atol=0.05)


def test_half_an_emoji_is_read_as_a_question_mark():
    shown = LanguageModelLabeller("Good?", tiny("causal"), examples={"Bad \ud83d": False})
    for labeller in (ZeroShotLabeller("Good.", tiny("entailment")), shown):
        cut, marked = label_texts(["Lovely \ud83d", "Lovely ?"], labeller)
        assert cut == pytest.approx(marked, abs=1e-5)
