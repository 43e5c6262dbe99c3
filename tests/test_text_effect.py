import csv
import io
import pickle

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import Ridge as ReferenceRidge

from causalnb import (
    InputError,
    OverlapError,
    coding_sample,
    estimate_effect,
    read_coded,
    refute,
    text_effect,
)
from causalnb.core.models import load_model
from causalnb.text import embeddings
from causalnb.text.embeddings import ENGLISH_MODEL, MULTILINGUAL_MODEL, default_model, read_whole
from causalnb.text.predicted_outcomes import (
    Ridge,
    deal_folds,
    telling_words,
    text_units,
    word_counts,
)

WORDS = ["dress", "shirt", "lovely", "awful"]


def encoder(texts):
    return np.array([[word in text for word in WORDS] for text in texts], float)


def reviews(seed=0, rows=1500, named=1.0, coded=300):
    """The effect of t on y is 1. The text gives t away, and names z in a share of the rows."""
    random = np.random.default_rng(seed)
    z = random.random(rows) < 0.4
    t = random.random(rows) < np.where(z, 0.8, 0.3)
    thing = np.where(random.random(rows) < named, np.where(z, "dress", "shirt"), "thing")
    tone = np.where(t, "lovely", "awful")
    table = pd.DataFrame({"z": z, "t": t, "y": t + 3 * z + random.normal(size=rows)})
    table["text"] = [
        f"{a} {b} {row:05}" for row, (a, b) in enumerate(zip(tone, thing, strict=True))
    ]
    table["sampled"] = random.permutation(rows) < coded
    return table.assign(kind=pd.Series(np.where(z, "dress", "shirt")).where(table["sampled"]))


def effect(table, treatment="t", outcome="y", **options):
    return text_effect(table, "text", treatment, outcome, **{"model": encoder} | options)


def stratified(table, by, outcome="y", among=slice(None)):
    means = table.groupby([by, "t"])[outcome].mean().unstack()
    return table[by][among].map(means[True] - means[False]).mean()


# The estimate


@pytest.mark.parametrize("target", ["ate", "att"])
def test_a_text_that_names_the_confounder_adjusts_as_the_confounder_would(target):
    table = reviews(rows=4000)
    table["y"] += 2 * table["t"] * table["z"]
    estimate = effect(table, target=target)
    among = table["t"] if target == "att" else slice(None)
    assert estimate.value == pytest.approx(stratified(table, "z", among=among), abs=0.06)
    assert f"({target.upper()})" in estimate.estimand
    known = estimate_effect(table, "t", "y", confounders=["z"], target=target, learner="linear")
    assert estimate.se == pytest.approx(known.se, rel=0.25)


def test_overlap_holds_although_the_text_gives_the_treatment_away():
    overlap = effect(reviews()).overlap
    assert overlap.text_auc > 0.99
    assert overlap[1:4] == pytest.approx((0.3, 0.8, 0), abs=0.05)


def test_the_range_holds_what_the_interval_misses():
    table = reviews(rows=4000, named=0.7)
    estimate = effect(table)
    best = stratified(table.assign(told=table["text"].str.split().str[1]), "told")
    assert estimate.value == pytest.approx(best, abs=0.06)
    assert estimate.range[0] < 1 < estimate.ci[0] and estimate.range[1] == estimate.ci[1]
    far = 2 * estimate.value - estimate.naive
    assert far - 8 * estimate.se < estimate.range[0] < far - 2 * estimate.se
    assert estimate.refit(table, caught=1).range == pytest.approx(estimate.ci)
    for words in ["at least 50%", "coding_sample", "AUC", "'text'", "sampling error alone"]:
        assert words in repr(estimate)


def test_the_range_starts_from_the_estimate_that_has_the_other_columns():
    table = reviews(named=0.7)
    estimate = effect(table, confounders="z")
    assert estimate.without_text == pytest.approx(stratified(table, "z"), abs=0.03)
    assert np.ptp(estimate.range) < 1.5 * np.ptp(estimate.ci)


def test_coded_rows_remove_the_bias_and_their_intervals_cover():
    estimates = [effect(reviews(s, 600, named=0.6, coded=150), coded="kind") for s in range(100)]
    values, errors = np.array([(estimate.value, estimate.se) for estimate in estimates]).T
    assert abs(values.mean() - 1) < 3 * values.std() / np.sqrt(len(values))
    assert errors.mean() == pytest.approx(values.std(), rel=0.18)
    assert np.mean([low < 1 < high for low, high in (e.ci for e in estimates)]) > 0.88
    assert "coded in 150 random rows" in repr(estimates[0])


def test_a_column_coded_in_full_is_an_ordinary_confounder():
    table = reviews(named=0.5)
    assert effect(table, coded="z").value == pytest.approx(stratified(table, "z"), abs=0.03)


def test_codes_of_any_type_give_one_answer():
    table = reviews(named=0.6)
    z, untidy = table["z"], np.where(table.index % 2, "Dress ", "dress")
    spellings = [
        z,
        z * 1.0,
        z.astype("boolean"),
        z.astype(int).astype(str),
        z.map({True: "是", False: "否"}).astype("category"),
        pd.Series(np.where(z, untidy, "blouse")),
    ]
    tables = [table.assign(kind=codes.where(table["sampled"])) for codes in spellings]
    tables.append(table.assign(kind=table["kind"].fillna(" ")))
    values = [effect(one, coded="kind").value for one in tables]
    assert values == pytest.approx([values[0]] * len(values), abs=0.002)


def test_a_continuous_code_beside_a_label():
    table = reviews(rows=3000, named=0.6, coded=600)
    price = np.random.default_rng(1).normal(size=len(table)) + table["t"]
    table = table.assign(y=table["y"] + price, price=price.where(table["sampled"]))
    estimate = effect(table, coded=["kind", "price"])
    assert abs(estimate.value - 1) < 3 * estimate.se < 0.5
    assert effect(table, coded="kind").value > 1.7


def test_a_word_list_and_a_labeller_give_the_column_s_answer():
    table = reviews().rename(columns={"z": "label"})
    value = effect(table).value
    listed = effect(table, ["Lovely", "superb"])
    assert listed.value == pytest.approx(value) and "coded_treatment" in repr(listed)
    assert listed.refit(table.drop(columns="t")).value == pytest.approx(value)
    assert effect(table, lambda text: 0.9 if "lovely" in text else 0.2).value == pytest.approx(
        value
    )
    by_name = effect(table, lambda text: text.split()[0], treated="awful")
    assert by_name.value == pytest.approx(-value, abs=0.05)


def test_a_coded_treatment_corrects_a_fallible_label():
    table = reviews(rows=3000)
    table["guess"] = table["t"] ^ (np.random.default_rng(1).random(len(table)) < 0.15)
    table["gold"] = table["t"].map({True: "Yes", False: "no "}).where(table["sampled"])
    assert effect(table, "guess").value < 0.3
    for coded in (None, "kind"):
        estimate = effect(table, "guess", coded_treatment="gold", coded=coded)
        assert abs(estimate.value - 1) < 3 * estimate.se < 0.4
    assert refute(estimate, tests=["placebo"], simulations=8)["passed"].all()


def test_a_binary_outcome_a_third_arm_and_confounders_of_any_type():
    table = reviews(rows=3000)
    table["liked"] = table["y"] > 2
    table["answer"] = table["liked"].map({True: "yes", False: "no"})
    table["arm"] = np.where(table.index % 4, np.where(table["t"], "warm", "cold"), "neither")
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(table.index % 50, "D")
    table["shop"] = np.resize(["a", "b", "c"], len(table))
    options = {"treated": "warm", "control": "cold", "confounders": ["day", "shop"]}
    estimate = effect(table, "arm", "answer", **options)
    reference = stratified(table[table["arm"] != "neither"], "z", "liked")
    assert estimate.value == pytest.approx(reference, abs=0.02)


def test_half_an_emoji_is_read_like_any_other_sign():
    table = reviews(rows=200)
    table["text"] = table["text"].astype(object).map(lambda text: text + "?")
    broken = pd.Series([text[:-1] + "\ud83d" for text in table["text"]], dtype=object)
    values = [effect(one, model="stand-in").value for one in (table, table.assign(text=broken))]
    assert values[0] == values[1]


def test_the_table_is_unchanged_and_its_labels_and_units_do_not_matter():
    table = reviews(named=0.7)
    odd = table.rename(columns={"text": 0, "t": 1, "y": "$y$", "kind": 3})
    odd = odd.set_axis(["same"] * len(table)).assign(**{"$y$": 1e6 * table["y"].to_numpy() + 1e9})
    before, state = odd.copy(), np.random.get_state()[1].copy()  # noqa: NPY002
    estimate = text_effect(odd, 0, 1, "$y$", coded=3, model=encoder)
    assert estimate.value == pytest.approx(1e6 * effect(table, coded="kind").value, rel=1e-4)
    pd.testing.assert_frame_equal(odd, before)
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002
    assert pickle.loads(pickle.dumps(estimate)).refit(odd).value == estimate.value
    estimate.plot().canvas.draw()


def test_empty_texts_are_kept_and_adjusted_for():
    table = reviews(rows=3000)
    blanks = np.resize(np.array([None, "", "  ", np.nan], object), len(table))
    table["text"] = np.where(table["z"], blanks, table["text"])
    estimate = effect(table)
    assert estimate.value == pytest.approx(stratified(table, "z"), abs=0.06)
    assert estimate.rows == 3000 and f"{table['z'].sum():,} empty" in repr(estimate)


def test_copies_of_a_text_share_a_fold_and_count_once():
    table = reviews(rows=600)
    assert effect(pd.concat([table] * 4)).se == pytest.approx(effect(table).se, rel=0.2)
    texts = [f"text {row % 100}" for row in range(300)] + ["thanks"] * 50 + [""] * 10
    folds = pd.Series(deal_folds(text_units(texts), np.zeros(len(texts)), 0))
    spread = folds.groupby(np.array(texts)).nunique()
    assert (spread.drop(["thanks", ""]) == 1).all() and (spread[["thanks", ""]] > 2).all()


def test_a_telling_word_is_found_when_the_embedding_misses_it():
    table = reviews()
    chinese = table["text"].str.replace(" dress ", "这条连衣裙").str.replace(" shirt ", "这件衬衫")
    for texts in (table["text"], chinese):
        estimate = effect(table.assign(text=texts), model=lambda texts: np.ones((len(texts), 3)))
        assert estimate.value == pytest.approx(stratified(table, "z"), abs=0.1)


def test_no_fold_learns_from_the_rows_that_it_predicts():
    random = np.random.default_rng(0)
    features, outcome = random.normal(size=(200, 30)), random.normal(size=200)
    folds, rows = np.arange(200) % 5, random.random(200) < 0.8
    ridge = Ridge(np.column_stack([np.ones(200), features]), folds, rows)
    fitted = ridge.predict(ridge.fit(outcome[None], [7.0]))[:, 0]
    for fold in range(5):
        seen = rows & (folds != fold)
        reference = ReferenceRidge(7.0).fit(features[seen], outcome[seen]).predict(features)
        np.testing.assert_allclose(fitted[fold], reference, atol=1e-6)
    counts = word_counts([" ".join(map(str, random.integers(150, size=20))) for _ in range(200)])
    training, chosen = folds != np.arange(5)[:, None], []
    for values in (outcome, np.where(folds == 0, 100 * features[:, 0], outcome)):
        words, by_fold = telling_words(counts, values, 1.0 * rows, training)
        chosen.append([words[:, own].tolist() for own in by_fold])
    assert chosen[0][0] == chosen[1][0] and chosen[0][1] != chosen[1][1]


@pytest.mark.parametrize("coded", [None, "kind"])
def test_refute_reads_no_text_again(coded):
    calls = []

    def counting(texts):
        calls.append(len(texts))
        return encoder(texts)

    estimate = effect(reviews(rows=800), ["lovely"], coded=coded, model=counting)
    report = refute(estimate, simulations=10)
    assert calls == [800]
    assert report.loc[["placebo", "random common cause", "subsets"], "passed"].all()
    assert abs(report.loc["placebo", "estimate"]) < 0.15


def test_a_confounder_that_fixes_the_treatment_is_refused():
    table = reviews()
    with pytest.raises(OverlapError):
        effect(table.assign(score=table["t"] + table.index / 1e5), confounders="score")


def never(texts):
    raise AssertionError("texts were read before the question was checked")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"text": 1.5}, {}, "holds no text"),
        ({"text": lambda d: ["a", *map(str.split, d["text"][1:])]}, {}, "holds a list"),
        ({"t": lambda d: d["y"]}, {}, "continuous"),
        ({"t": lambda d: d.index < 7}, {}, "at least 10"),
        ({"y": lambda d: d["y"].where(d.index > 0)}, {}, "missing"),
        ({}, {"treatment": "tone"}, "Unknown column"),
        ({}, {"treatment": ["absent"]}, "single arm"),
        ({}, {"treatment": pd.Series(["yes", "no"] * 750)}, "not its values"),
        ({}, {"confounders": ["text"]}, "named twice"),
        ({}, {"coded": "knid"}, "Did you mean 'kind'"),
        ({}, {"caught": 0}, "caught is a share"),
        ({"kind": lambda d: d["kind"].where(d.index < 100)}, {"coded": "kind"}, "at least 100"),
        ({"kind": lambda d: d["kind"].where(d["z"])}, {"coded": "kind"}, "same 'kind'"),
        ({"kind": lambda d: d["z"].where(d["y"] > 2)}, {"coded": "kind"}, "not a random sample"),
        ({}, {"coded": ["kind", "z"]}, "same rows"),
        ({"g": lambda d: d.index % 3}, {"coded_treatment": "g"}, "two values"),
        ({}, {"model": lambda texts: np.ones(3)}, "one row of finite numbers"),
    ],
)
def test_bad_input_is_refused_by_name(change, options, message):
    with pytest.raises(InputError, match=message):
        effect(reviews().assign(**change), **{"model": never} | options)


# Reading


def test_a_long_text_is_read_to_its_end():
    network, tokenizer = model = load_model(ENGLISH_MODEL, "text", "cpu", torch.float32)
    long = "The parcel came on a grey morning. " * 70 + "It held a dress."
    ids, total = tokenizer.encode(long, add_special_tokens=False, verbose=False), 0
    assert len(ids) > 512
    with torch.no_grad():
        for start in range(0, len(ids), 126):
            window = [tokenizer.cls_token_id, *ids[start : start + 126], tokenizer.sep_token_id]
            total += network(torch.tensor([window])).last_hidden_state[0].sum(0)
    _, vector = read_whole(["Short.", long], model)
    np.testing.assert_allclose(vector, total / total.norm(), atol=1e-5)


def test_chinese_does_not_go_through_the_english_model():
    english = ["A naïve café review, 5 μm thick 😀", *["A plain review of a blue dress."] * 99]
    assert default_model(english) == ENGLISH_MODEL
    assert default_model([*english, "这条裙子很好看"]) == MULTILINGUAL_MODEL
    assert default_model(["La robe est très jolie, mais trop étroite."]) == MULTILINGUAL_MODEL
    with pytest.raises(InputError, match="cannot read the script"):
        read_whole(["这条裙子很好看", "衬衫缩水了"], ENGLISH_MODEL)


def test_the_default_model_follows_the_texts_and_reads_each_once(monkeypatch):
    read = []

    def reading(texts, model, device):
        read.append(model)
        return encoder(texts)

    monkeypatch.setattr(embeddings, "read_whole", reading)
    english = reviews(rows=300)
    mixed = english.assign(text=["很好看", *english["text"][1:]])
    effect(english, model=None).refit(mixed).refit(mixed[1:])
    assert read == [ENGLISH_MODEL, MULTILINGUAL_MODEL]


def test_embeddings_are_cached_whatever_the_order_of_the_rows(tmp_path):
    table = reviews(rows=200)
    for rows in (table, table[::-1]):
        assert "stand-in" in repr(effect(rows, model="stand-in"))
    assert len(list((tmp_path / "cache" / "computed").glob("*.npz"))) == 1


# The sample to code

AWKWARD = [
    "=1+1",
    "+44 20",
    "-5",
    "@home",
    "0012",
    "a;=2+2",
    'two\nlines, "quoted"',
    "连衣裙很好看",
    None,
]


def awkward_table():
    texts = [
        *AWKWARD,
        "long " * 15_000,
        *(f"这件衣服的质量非常好，我很喜欢 {n}" for n in range(30)),
    ]
    return pd.DataFrame({"body": texts, "y": 1.0}, index=["same"] * len(texts))


def sheet_of(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")


def test_the_sample_is_safe_to_open(tmp_path):
    path = coding_sample(awkward_table(), "body", tmp_path / "sample.csv", rows=40)
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    content = path.read_bytes().decode("utf-8-sig")
    for delimiter in ",;":
        rows = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter)
        cells = [cell for row in rows for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
        assert delimiter == ";" or max(map(len, cells)) < 32_767
    sheet = sheet_of(path)
    assert "y" not in sheet
    whole = set(sheet.filter(like="text").sum(axis=1))
    assert {"'=1+1", "'0012", *AWKWARD[6:8], "", ("long " * 15_000).strip()} <= whole


def test_the_sample_is_random_and_overwrites_nothing(tmp_path):
    table = reviews().drop(columns="kind")
    paths = [coding_sample(table, "text", tmp_path / f"{n}.csv", rows=n) for n in (100, 300)]
    small, large = map(sheet_of, paths)
    assert small.equals(large[:100]) and large["key"].is_unique
    assert abs(large["text"].str[-5:].astype(int).mean() - 750) < 75
    paths[0].write_text("an afternoon's work")
    with pytest.raises(InputError, match="exists"):
        coding_sample(table, "text", paths[0])
    assert paths[0].read_text() == "an afternoon's work"
    for options, message in [({"rows": 1501}, "1,500 rows"), ({"columns": "y"}, "taken")]:
        with pytest.raises(InputError, match=message):
            coding_sample(table, "text", tmp_path / "new.csv", **options)


def test_half_an_emoji_goes_out_and_comes_back(tmp_path):
    table = pd.DataFrame({"text": ["cut \ud83d", "whole"]}, dtype=object)
    path = coding_sample(table, "text", tmp_path / "s.csv", rows=2)
    sheet_of(path).assign(coded=lambda sheet: sheet["text"]).to_csv(path, index=False)
    assert read_coded(table, "text", path)["coded"].tolist() == ["cut ?", "whole"]


def test_a_sample_that_cannot_be_written_whole_is_not_left(tmp_path):
    resource, table = pytest.importorskip("resource"), reviews(rows=20)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match="Could not write"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
            coding_sample(table, "text", tmp_path / "s.csv", rows=20)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not (tmp_path / "s.csv").exists()


def as_workbook(sheet, path):
    book = openpyxl.Workbook()
    for row in [list(sheet), *sheet.to_numpy().tolist()]:
        book.active.append(row)
    book.save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda sheet, path: sheet.to_csv(path, index=False, encoding="utf-8-sig")),
        ("a.csv", lambda sheet, path: sheet.to_csv(path, index=False, sep=";", encoding="gbk")),
        ("a.txt", lambda sheet, path: sheet.to_csv(path, index=False, sep="\t", encoding="utf-16")),
        ("a.xlsx", as_workbook),
    ],
)
def test_the_filled_file_comes_back_to_its_rows(tmp_path, name, save):
    table = awkward_table().iloc[np.r_[:9, 10:40]]
    path = coding_sample(table, "body", tmp_path / "s.csv", rows=30, columns=["size", "答案"])
    sheet = sheet_of(path)
    positions = sheet["key"].str.extract(r"(\d+)")[0].astype(int)[:25]
    sheet.loc[:24, "size"], sheet.loc[:24, "答案"] = positions.astype(str), "NA"
    save(sheet.sort_values("text"), tmp_path / name)
    filled = read_coded(table, "body", tmp_path / name)
    expected = np.where(np.isin(np.arange(39), positions), np.arange(39), np.nan)
    np.testing.assert_array_equal(filled["size"], expected)
    assert (filled["答案"] == "NA").sum() == 25 and "size" not in table


def test_a_file_that_no_longer_fits_is_refused(tmp_path):
    table = reviews(rows=100)
    path = coding_sample(table, "text", tmp_path / "s.csv", rows=20)
    with pytest.raises(InputError, match="Nothing is filled"):
        read_coded(table, "text", path)
    sheet = sheet_of(path).assign(coded="dress")
    for changed, given, message in [
        (sheet.drop(index=3), table, "numbered 4 are skipped"),
        (sheet.assign(coded=sheet["coded"].where(sheet.index != 5)), table, "numbered 6"),
        (pd.concat([sheet, sheet[:1]]), table, "twice"),
        (sheet.drop(columns="key"), table, "'key'"),
        (sheet, table[1:], "another table"),
        (sheet, table.assign(coded=0), "already has"),
    ]:
        changed.to_csv(path, index=False)
        with pytest.raises(InputError, match=message):
            read_coded(given, "text", path)


@pytest.mark.parametrize(
    ("codes", "form", "expected"),
    [
        (["服装", "鞋"], {"encoding": "gbk"}, None),
        (["👍", "👎"], {}, None),
        (["café", "thé"], {"encoding": "cp1252", "lineterminator": "\r"}, None),
        (["0,5", "2"], {"sep": ";"}, [0.5, 2]),
        (["1,234", "950"], {"sep": ";"}, None),
        (["1,2", "3"], {}, None),
    ],
)
def test_codes_come_back_as_they_were_meant(tmp_path, codes, form, expected):
    table = reviews(rows=20)
    path = coding_sample(table, "text", tmp_path / "s.csv", rows=20)
    sheet_of(path).assign(coded=codes * 10).to_csv(path, index=False, **form)
    assert set(read_coded(table, "text", path)["coded"]) == set(expected or codes)


def test_numbers_with_commas_do_not_become_labels():
    table = reviews(rows=600)
    table["size"] = table["kind"].map({"dress": "0,5", "shirt": "1"})
    with pytest.raises(InputError, match="commas, such as '0,5'"):
        effect(table, coded="size")
    assert effect(table.astype({"size": "category"}), coded="size").coded_rows == 300


def test_codes_in_arrow_strings_lose_their_case_and_blanks():
    table = reviews(rows=600)
    typed = table["kind"].where(table.index % 2 == 0, table["kind"].str.upper()).fillna("")
    arrow = table.assign(kind=typed.astype(pd.ArrowDtype(pa.string())))
    assert effect(arrow, coded="kind").ci == pytest.approx(effect(table, coded="kind").ci)


def test_the_checks_get_the_chance_of_treatment_within_the_two_compared_arms():
    table = reviews(rows=900)
    table["t"] = np.where(table.index % 2, "other", np.where(table["t"], "a", "b"))
    compared = effect(table, treated="a", control="b").trials.adjusted()
    assert compared.chance.mean() == pytest.approx(compared.treatment.mean(), abs=0.03)
