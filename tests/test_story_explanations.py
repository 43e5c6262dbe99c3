"""Rules, their scores, the explainer, and a story's graph."""

import io
from copy import deepcopy
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot as plt
from sacrebleu import corpus_bleu
from sklearn.base import clone
from transformers import LlamaConfig, LlamaForCausalLM

from causalnb import DIMENSIONS, Rule, StoryExplainer, parse_rule, score_rules, story_graph
from causalnb.core.devices import seeded
from causalnb.core.errors import InputError
from causalnb.core.models import Loaded, fingerprint, load_model
from causalnb.generation.pair_tuning import blank_writer, tune_weights, with_weights
from causalnb.generation.rule_tables import read_questions, read_rules, read_story
from causalnb.generation.rules import CONNECTIVES
from causalnb.generation.short_training import Recipe
from causalnb.generation.story_explainer import mixed_batches, training_pairs
from causalnb.generation.story_explanations import selection_label
from causalnb.generation.story_graphs import stated_at
from causalnb.language.greedy import Written, write_greedily
from causalnb.worlds.mishaps import mishap_world, sample_mishaps

STORY = ["Mia overslept.", "Mia skipped breakfast.", "Mia missed the bus."]
RULES = [
    (2, 1, "Mia overslept >Causes/Enables> Mia missed the bus"),
    (0, 6, "Mia overslept >Causes/Enables> Mia skipped breakfast"),
    (1, 10, "Mia skipped breakfast >Results in> Mia is hungry"),
    (0, 1, "escaped"),
]
TABLE = pd.DataFrame(
    [(STORY, *row, row[2].replace("Mia", "Someone_A")) for row in RULES],
    columns=["story", "selected", "dimension", "specific", "general"],
    index=[7, 3, 3, "x"],
)
RECIPE = {"layers": None, "epochs": 80, "learning_rate": 3e-3, "max_new_tokens": 24}


@pytest.fixture(scope="module")
def encoder():
    return load_model("stand-in", "text", "cpu", torch.float32)


@pytest.fixture(scope="module")
def mishaps():
    return sample_mishaps(6)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    prompts, targets = training_pairs(TABLE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAUSALNB_CACHE", str(tmp_path_factory.mktemp("cache")))
        tokenizer = blank_writer(prompts + targets, "cpu", verbatim=True).tokenizer
        shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
        shape |= {"num_attention_heads": 4, "vocab_size": len(tokenizer), "initializer_range": 0.08}
        with seeded(0):
            network = LlamaForCausalLM(LlamaConfig(**shape, eos_token_id=tokenizer.eos_token_id))
        return StoryExplainer(Loaded(network.eval(), tokenizer), **RECIPE).fit(TABLE)


def test_each_dimension_has_one_of_five_connectives():
    assert list(DIMENSIONS) == list(range(1, 11)) and len(CONNECTIVES) == 5
    for number, dimension in DIMENSIONS.items():
        assert (
            parse_rule(f"a >{dimension.connective}> b", number).other_side(number)
            == "ab"[number > 5]
        )
        for other in set(CONNECTIVES) - {dimension.connective}:
            with pytest.raises(InputError, match=f"Dimension {number} takes"):
                parse_rule(f"a >{other}> b", number)


@pytest.mark.parametrize(
    "text",
    [
        "Mia  buys\ta kite >Results in>  Mia possess(es) it ",
        "下雨 >Causes> $5 😢 <b",
        "a >Enables> b\r\n",
    ],
)
def test_parsing_then_formatting_only_normalises_spaces(text):
    assert str(parse_rule(text)) == " ".join(text.split())
    assert parse_rule("a>causes / enables>b") == Rule("a", "Causes/Enables", "b")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "escaped",
        " >Causes> b",
        "a >Cause> b",
        "a >Causes> b >Causes> c",
        "a >Causes> b ** c",
        None,
    ],
)
def test_a_malformed_rule_is_refused(text):
    with pytest.raises(InputError, match="rule|connective"):
        parse_rule(text)


def test_binding_a_general_rule_gives_the_specific_one():
    rule = parse_rule(
        "Some People_A ((who are Someone_A's kin)) give Something_A (that is a toy (or game)) "
        ">Results in> Someone_A ('s son) possess(es) Something_A"
    )
    assert rule.variables == {
        "Some People_A": "who are Someone_A's kin",
        "Something_A": "that is a toy (or game)",
        "Someone_A": "",
    }
    bound = rule.bind({"Some People_A": "Aunts", "Something_A": r"a \1", "Someone_A": "Mia"})
    assert str(bound) == r"Aunts give a \1 >Results in> Mia ('s son) possess(es) a \1"
    assert "((who are Mia's kin))" in rule.bind({"Someone_A": "Mia"}).antecedent
    with pytest.raises(InputError, match="Someone_B"):
        rule.bind({"Someone_B": "Tom"})


def test_there_are_a_hundred_labels_and_the_sentence_is_last_only_for_causes():
    asked = [(*pair, number) for pair in permutations(range(5), 2) for number in DIMENSIONS]
    assert len({selection_label(*each) for each in asked}) == 100
    for selected, other, number in asked:
        assert selection_label(selected, other, number).endswith(f"<s_{selected}>") == (number <= 5)


def test_the_world_s_rules_are_its_arrows_and_pass_the_but_for_test(mishaps):
    world, days = mishap_world(), mishaps["day"].max() + 1
    actual = world.sample(days)
    assert len(mishaps) == 6 * 50 and list(map(len, read_rules(mishaps, "general"))) == list(
        map(len, mishaps["other"])
    )
    for (day, event), rows in mishaps.groupby(["day", "event"]):
        before = rows["dimension"] <= 5
        for part, linked in [(rows[before], world.graph.pred), (rows[~before], world.graph.succ)]:
            assert set(part["other"].sum()) == {
                other for other in linked[event] if actual.at[day, other]
            }
    for row in mishaps[mishaps["dimension"] == 1].explode("other").dropna().itertuples():
        assert world.do(**{row.other: 0}).sample(days).at[row.day, row.event] == 0


def test_a_table_reads_the_same_however_it_was_saved(mishaps):
    expected = training_pairs(mishaps)
    assert training_pairs(pd.read_csv(io.StringIO(mishaps.to_csv()))) == expected
    arrays = pd.read_parquet(io.BytesIO(mishaps.to_parquet()))
    assert training_pairs(arrays) == expected
    assert training_pairs(pd.read_csv(io.StringIO(arrays.to_csv()))) == expected
    quoted = ("It's 'a' 'b',, he said.", 'She said "no".')
    assert read_story(str(list(quoted))) == read_story(str(np.array(quoted))) == quoted
    joined = mishaps.assign(
        **mishaps[["specific", "general"]].map(lambda rules: "****".join(rules) or None)
    )
    assert training_pairs(joined.assign(story=joined["story"].map(" ".join))) == expected
    assert read_story("\ufeffIt rained.\r\n") == ("It rained.",)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"selected": 3}, "Row 7: selected must be a position from 0 to 2"),
        ({"selected": -1}, "selected must be"),
        ({"selected": "Mia overslept."}, "selected must be"),
        ({"dimension": 0}, "from 1 to 10"),
        ({"dimension": 2}, "takes >Motivates>"),
        ({"story": None}, "must be text"),
        ({"story": " "}, "empty"),
        ({"story": "It rained. " * 51}, "50 sentences"),
        ({"general": None}, "Give both forms"),
        ({"specific": "escaped", "general": ""}, "no rules"),
    ],
)
def test_a_bad_table_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        StoryExplainer("stand-in").fit(TABLE.assign(**change))


def test_bleu_is_sacrebleu_s_and_escaped_rows_do_not_count(mishaps, encoder):
    applies = mishaps["specific"].map(bool)
    written = mishaps[["specific", "general"]].map(
        lambda rules: rules[-1].replace(" got ", " is ") if rules else "escaped"
    )
    written.iloc[np.flatnonzero(applies)[::4]] = "Mia overslept, and that is no rule"
    every = score_rules(mishaps, written, model=encoder)
    answered = score_rules(mishaps[applies], written[applies], model=encoder)
    assert every.intervals() == answered.intervals()
    assert set(every.minus(answered).values()) == {(0, 0, 0)}
    for form in ["specific", "general"]:
        references = [[rules[end] for rules in mishaps[form][applies]] for end in (0, -1)]
        expected = corpus_bleu(list(written[form][applies]), references).score
        assert every.intervals()[f"{form} BLEU"].value == pytest.approx(expected)
    assert every.by_dimension()["questions"].sum() == applies.sum()


def test_selection_is_the_share_of_references_that_agree(encoder):
    right, wrong = RULES[0][2], "Mia skipped breakfast >Causes/Enables> Mia missed the bus"
    references = [[right, right, wrong]] * 4
    table = TABLE.iloc[[0] * 4].assign(specific=references, general=references)
    written = [right, wrong, right.replace("Causes/", ""), None]
    scores = score_rules(
        table, pd.DataFrame({"specific": written, "general": written}), model=encoder
    )
    assert scores.intervals()["selection"].value == pytest.approx((2 / 3 + 1 / 3) / 4)
    assert "selection: 0.25" in repr(scores)


def test_a_slip_in_a_general_reference_is_scored_as_text(encoder):
    slips = TABLE[:3].assign(general=[["a b >Motivates> c d >Motivates> e", ""]] * 3)
    written = TABLE[:3].assign(general="a b >Motivates> c d >Motivates> e")
    found = score_rules(slips, written, model=encoder).intervals()
    assert found["general BLEU"].value == pytest.approx(100)


def test_predictions_must_answer_the_same_questions(encoder):
    with pytest.raises(InputError, match="another order"):
        score_rules(TABLE, TABLE[::-1], model=encoder)
    with pytest.raises(InputError, match="4 questions and 2 predictions"):
        score_rules(TABLE, TABLE[:2], model=encoder)
    with pytest.raises(InputError, match="different questions"):
        score_rules(TABLE, TABLE, model=encoder).minus(
            score_rules(TABLE[:2], TABLE[:2], model=encoder)
        )


def test_a_side_is_stated_only_by_a_near_sentence_other_than_its_own():
    assert stated_at(np.array([0.9, 0.8, 0.1]), 1) == 0
    assert stated_at(np.array([0.5, 0.4, 0.1]), 1) is None
    assert stated_at(np.array([0.9, 0.95, 0.1]), 1) is None
    assert stated_at(np.array([1.0]), 0) is None


def test_the_graph_has_the_rules_arrows_and_one_node_for_a_hidden_common_cause(encoder):
    found = story_graph(STORY, TABLE, threshold=0.999, model=encoder)
    assert set(found.graph.edges) == {(0, 2), (0, 1), (1, "Mia is hungry")}
    rules = [
        (0, 1, "Mia overslept >Causes/Enables> Mia skipped breakfast"),
        (1, 1, "mia overslept. >Causes/Enables> Mia missed the bus"),
        (1, 6, "Mia missed the bus >Causes/Enables> mia missed the bus"),
        (1, 9, r"Mia missed the bus >Results in> Mia owes $5 and $\x"),
    ]
    table = pd.DataFrame(rules, columns=["selected", "dimension", "specific"])
    found = story_graph(STORY[1:], table, threshold=0.999, model=encoder)
    assert set(found.graph.succ["Mia overslept"]) == {0, 1} and len(found.graph.edges) == 3
    for most, boxes in [(None, 4), (0, 2)]:
        axes = found.plot(most)
        axes.figure.canvas.draw()
        assert sum(type(patch).__name__ == "Rectangle" for patch in axes.patches) == boxes
        plt.close(axes.figure)
    unscored = story_graph(STORY, TABLE.assign(score=None), threshold=0.999, model=encoder)
    assert len(unscored.graph.edges) == 3
    with pytest.raises(InputError, match="two columns"):
        story_graph(STORY, pd.concat([TABLE, TABLE["dimension"]], axis=1), model=encoder)
    with pytest.raises(InputError, match="another story"):
        story_graph(STORY[::-1], TABLE, model=encoder)


@pytest.mark.parametrize("task", ["causal", "seq2seq"])
def test_greedy_decoding_agrees_with_generate_as_texts_leave_the_batch(task):
    if task == "causal":
        network, tokenizer = deepcopy(load_model("stand-in", task, "cpu", torch.float32))
        network.generation_config.eos_token_id = list(range(0, 256, 7))
        prompts = [f"{'ab' * n} {n}" for n in range(8)]
    else:
        prompts, targets = list("abcd"), ["a", "b c d", "c d e f g", "d e f g h i j"]
        blank = blank_writer(targets, "cpu")
        weights = tune_weights(blank, prompts, targets, Recipe(None, 60, 5e-3))
        network, tokenizer = with_weights(blank, weights)
    found = write_greedily(load_model((network, tokenizer), task), prompts, 13)
    assert len({len(each.text) for each in found}) > 2
    for prompt, (text, score, ended) in zip(prompts, found, strict=True):
        given = torch.tensor([tokenizer(prompt)["input_ids"]])
        options = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 13}
        plain = network.generate(given, attention_mask=torch.ones_like(given), **options)
        tokens = plain.sequences[0, -len(plain.logits) :].tolist()
        assert ended == (tokens[-1] in np.atleast_1d(network.generation_config.eos_token_id))
        assert text == tokenizer.decode(tokens[: len(tokens) - ended], skip_special_tokens=True)
        assert score == pytest.approx(
            torch.cat(plain.logits).log_softmax(-1).amax(-1).mean().item(), abs=1e-3
        )


def test_it_learns_its_rules_and_when_to_decline(fitted, encoder):
    found = fitted.predict(TABLE)
    assert found.index.equals(TABLE.index) and read_questions(found) == read_questions(TABLE)
    for form in ["specific", "general"]:
        assert list(found[form]) == [*TABLE[form][:3], ""]
    assert found["text"].iloc[-1] == "escaped" and fitted.predict(TABLE[:0]).empty
    explained = fitted.explain(" ".join(STORY), 2, [1], similarity_model=encoder)
    assert repr(explained) == "Mia overslept. -> Mia missed the bus."
    assert len(fitted.explain(STORY, similarity_model=encoder).rules) == 3 * 3


@pytest.mark.parametrize(
    "text, ended, forms",
    [
        ("a > b ** c > d e", False, ["a >Causes/Enables> b", ""]),
        ("a > b", False, ["", ""]),
        ("a > b > c ** c > d", True, ["", "c >Causes/Enables> d"]),
    ],
)
def test_a_rule_that_is_cut_off_or_malformed_is_not_returned(
    fitted, monkeypatch, text, ended, forms
):
    monkeypatch.setattr(
        "causalnb.generation.story_explainer.write_greedily", lambda *_: [Written(text, 0, ended)]
    )
    assert fitted.predict(TABLE[:1])[["specific", "general"]].to_numpy().tolist() == [forms]


def test_it_refuses_what_it_cannot_answer(fitted):
    with pytest.raises(InputError, match="learned nothing"):
        StoryExplainer().explain(STORY)
    with pytest.raises(InputError, match="not 2"):
        fitted.explain(STORY, dimensions=2)
    with pytest.raises(InputError, match="knows its words"):
        fitted.explain(["下雨了。", "地湿了。"])
    with pytest.raises(InputError, match="empty"):
        fitted.explain("")


def test_refusals_share_their_batches_with_rules(mishaps, monkeypatch):
    prompts, targets = training_pairs(mishaps)
    blank, used = blank_writer(prompts + targets, "cpu", verbatim=True), []
    monkeypatch.setattr(
        "causalnb.generation.story_explainer.tune_weights",
        lambda *_, batching, **__: used.append(batching) or {},
    )
    for table in [mishaps, mishaps[mishaps["specific"].map(bool)]]:
        StoryExplainer(blank).fit(table)
    assert used[0] is mixed_batches and used[1] is not mixed_batches
    lengths = [(b["labels"] >= 0).sum(1).tolist() for b in used[0](blank, prompts, targets, 50)]
    assert all(min(batch) == 2 < max(batch) for batch in lengths)
    assert sorted(np.concatenate(lengths)) == sorted(len(text.split()) + 1 for text in targets)


def test_saving_and_loading_keep_the_answers(fitted, tmp_path):
    loaded = StoryExplainer.load(fitted.save(tmp_path / "explainer"), "cpu")
    pd.testing.assert_frame_equal(loaded.predict(TABLE), fitted.predict(TABLE))


def test_a_causal_model_is_copied_and_the_seed_fixes_the_result(tmp_path, monkeypatch):
    base = load_model("stand-in", "causal", "cpu", torch.float32)
    before, state = fingerprint(base), torch.get_rng_state()
    first = StoryExplainer(base, layers=1, max_new_tokens=4).fit(TABLE)
    monkeypatch.setenv("CAUSALNB_CACHE", str(tmp_path / "another"))
    assert fingerprint(clone(first).fit(TABLE).writer_) == fingerprint(first.writer_) != before
    assert fingerprint(base) == before and torch.equal(state, torch.get_rng_state())
    with pytest.raises(InputError, match="at most 8,192"):
        first.explain(["It rained" + " on" * 3000], dimensions=1)


def test_tuning_reaches_the_encoder_and_drops_dropout_only_if_asked():
    base = load_model("stand-in", "seq2seq", "cpu", torch.float32)

    def tuned(seed=0, **options):
        return tune_weights(base, ["a b"], ["c"], Recipe(1, seed=seed), **options)

    def same(first, second):
        return all(np.array_equal(first[name], second[name]) for name in first)

    assert {name[:15] for name in tuned()} == {"decoder.block.1"}
    assert {name[:15] for name in tuned(encoder=True)} == {"decoder.block.1", "encoder.block.1"}
    assert same(tuned(dropout=False), tuned(dropout=False, seed=1)) and not same(
        tuned(), tuned(seed=1)
    )


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(fitted):
    blank = fitted.model._replace(network=deepcopy(fitted.model.network).cuda())
    on_cuda = StoryExplainer(blank, **RECIPE).fit(TABLE)
    assert on_cuda.writer_.network.device.type == "cuda"
    assert list(on_cuda.predict(TABLE)["text"]) == list(fitted.predict(TABLE)["text"])
