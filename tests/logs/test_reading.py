"""Tables as people save them, and what their columns become."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

import agents_tk as atk
from agents_tk.core import host
from agents_tk.datasets import sources
from agents_tk.datasets.conforming import conformed
from agents_tk.datasets.dataset import rows_of
from exporters.formats.specs import ArraySpec
from tests.helpers import DATA

NAMES = {
    "observation": ["age", "zip code", "country", "spend", "member"],
    "action": "item",
    "reward": "click",
    "propensity": "p",
}
CLEAN = """age,zip code,country,spend,member,item,click,p
30,00700,NA,1234.5,true,hat,1,0.25
,12345,Österreich,0.5,false,007,0,0.5
50,00700,,-3.25,true,hat,0,0.125
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines()
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN.replace("1234,5", "1.234,5"),
    "formatted": CLEAN.replace("1234.5", '"$1,234.50"').replace("0.25", "25%"),
    "title": f"Items and clicks,,,,,,,\n\n{CLEAN}",
    "excel's first line": f"sep=;\n{GERMAN}",
    "empty rows": "\n".join([HEADER, "", ROWS[0], ",,,,,,,", "  ", *ROWS[1:], ",,"]),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "other case": CLEAN.replace(HEADER, HEADER.upper().replace(" ", "_")).replace("true", "TRUE"),
    "spaces": CLEAN.replace(",", " , "),
    "index": "\n".join([f",{HEADER}", *(f"{i},{row}" for i, row in enumerate(ROWS))]),
    "not available": CLEAN.replace("\n,12345", "\nN/A,12345"),
}


@pytest.fixture
def read(tmp_path):
    def call(text, name="log.csv", **options):
        (path := tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return atk.read_dataset(path, **NAMES | options)

    return call


def category(*names):
    return ArraySpec((), "int64", 0, len(names), True, categories=names)


def assert_is_the_clean_table(data):
    assert data.spec.observation == {
        "age": ArraySpec((), fill=40.0),
        "zip code": category("00700", "12345"),
        "country": category("", "NA", "Österreich"),
        "spend": ArraySpec(()),
        "member": ArraySpec((), bool),
    }
    assert data.spec.action.categories == ("007", "hat")
    expected = {
        "age": [30, np.nan, 50],
        "zip code": [0, 1, 0],
        "country": [1, 2, 0],
        "spend": [1234.5, 0.5, -3.25],
        "member": [True, False, True],
    }
    np.testing.assert_equal(data.steps.observation, expected)
    np.testing.assert_equal(data.steps[2:5], ([1, 0, 1], [1, 0, 0], [0.25, 0.5, 0.125]))
    assert data.steps.terminated.all()
    assert not data.has_episodes


@pytest.mark.parametrize("text", [CLEAN, *SAVED.values()], ids=["clean", *SAVED])
def test_a_file_as_spreadsheets_save_it_reads_as_the_clean_one(read, text):
    assert_is_the_clean_table(read(text))


def test_every_kind_of_table_reads_alike(read, tmp_path):
    assert_is_the_clean_table(read(CLEAN.encode("utf-16")))
    assert_is_the_clean_table(read(gzip.compress(CLEAN.encode()), "log.csv.gz"))
    options = {"dtype": {"zip code": str}, "keep_default_na": False, "na_values": [""]}
    frame = pd.read_csv(tmp_path / "log.csv.gz", **options)
    assert_is_the_clean_table(atk.read_dataset(frame, **NAMES))
    assert_is_the_clean_table(read(frame.to_parquet(), "log.parquet"))
    assert_is_the_clean_table(read(frame.to_json(orient="records", lines=True), "log.jsonl"))
    frame["country"] = frame.country.fillna("")
    assert_is_the_clean_table(read("\n".join(map(json.dumps, frame.to_dict("records"))), "a.jsonl"))
    for index, row in enumerate(ROWS):
        (tmp_path / f"day [{index}].csv").write_text(f"{HEADER}\n{row}\n", "utf-8")
    assert_is_the_clean_table(atk.read_dataset(tmp_path / "day [*].csv", **NAMES))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-3.25", "lots", "line 6, column 'spend': 'lots' is not a number"),
        ("-3.25", "inf", "line 6, column 'spend': inf is over"),
        ("hat,0,0.125", ",0,0.125", "line 6, column 'item': the action is missing"),
        ("hat,0,0.125", "Hat,0,0.125", "line 6, column 'item': 'Hat' is also spelt 'hat'"),
        (
            "hat,0,0.125",
            "hat,,0.125",
            "line 6, column 'click': the reward is missing, as in 1 of 3",
        ),
        ("0.125", "0", "line 6, column 'p': it is 0"),
        ("0.125", "12.5", "line 6, column 'p': 12.5 is over 1"),
        ("0.125", "0,125", "line 6: it has 9 cells, and the header 8"),
        ("country", "county", "no column 'country', which `observation` names. Did you mean"),
        ("member", "age", "has 2 columns called 'age'"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_its_column(read, old, new, message):
    text = "A title\n" + CLEAN.replace("\n50,", "\n\n50,")
    with pytest.raises(ValueError, match=message):
        read(text.replace(old, new))


def test_other_files_that_cannot_be_read_name_the_cause(read):
    names = {"observation": "x", "action": "a", "reward": "r", "propensity": None}
    line = '{"x": 1, "a": "b", "r": 0}\n'
    for text, name, message in [
        (
            CLEAN.encode("cp1252").replace(b"country", b"x").replace(b"item,click", b"a,r"),
            "a.csv",
            "not UTF-8 .* from line 3",
        ),
        ("x;a;r\n1.234;b;0\n", "a.csv", "line 2, column 'x': '1.234' may have a decimal mark"),
        ("x,a,r\n2027-01-01,b,0\n", "a.csv", "holds dates"),
        ("x,a,r\n1,b,$3\n1,b,4\n1,b,¥300\n", "a.csv", "line 4, column 'r': .* another currency"),
        ("x,a,r\n", "a.csv", "no rows"),
        ("", "a.csv", "is empty"),
        ("PK", "a.xlsx", "is a workbook"),
        ("junk", "a.parquet", "cannot be read"),
        (f"{line}\n{line}{{oops\n", "a.jsonl", "line 4: it must be one JSON object"),
        (line * 2 + line.replace("1", '"one"'), "a.jsonl", r"line 3: Column\(/x\) changed"),
        (line.replace("1", '"94110"'), "a.jsonl", "Name it in `categorical` or in `numeric`"),
        (line.replace("1", "[1, 2]") + line.replace("1", "[1]"), "a.jsonl", "line 2, column 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text, name, **names)
    for mark, value in ((",", 1234), (".", np.float32(1.234))):
        assert read("x;a;r\n1.234;b;0\n", decimal=mark, **names).steps.observation["x"] == value
    with pytest.raises(ValueError, match="'click' is the `reward`, so the policy cannot see it"):
        read(CLEAN, observation=["age", "click"])


def test_the_whole_column_decides_what_it_is(read, monkeypatch):
    monkeypatch.setattr(sources, "_BYTES_A_CHUNK", 256)
    rows = "".join(f"{i % 7 + 10},{i % 3},0\n" for i in range(300))
    names = {"observation": "*", "action": "a", "reward": "r", "propensity": None}
    assert read(f"x,a,r\n{rows}", **names).spec == atk.EnvSpec(
        {"x": ArraySpec(())}, ArraySpec((), "int64", 0, 2, True)
    )
    data = read(f"x,a,r\n{rows}007,7,0\n", **names)
    assert data.spec.observation["x"].categories == ("007", *map(str, range(10, 17)))
    assert data.spec.action.categories == (0, 1, 2, 7)
    assert data.steps.observation["x"][[0, 8, -1]].tolist() == [1, 2, 0]
    for row, column in (("ten,1,0", "x"), ("10,n/a,0", "a")):
        with pytest.raises(ValueError, match=f"line 302, column '{column}'"):
            read(f"x,a,r\n{rows}{row}\n", **names)


def test_an_action_is_a_category_or_a_quantity(read):
    text = "x,price,id,r\n1,9.99,9007199254740993,0\n2,14.50,3.0,1\n"
    names = {"observation": "x", "reward": "r", "propensity": None}
    assert read(text, action="price", **names).spec.action == ArraySpec((), "float32", 9.99, 14.5)
    assert read(text, action="price", categorical="price", **names).spec.action.categories == (
        "14.50",
        "9.99",
    )
    assert read(text, action=["id", "price"], **names).spec.action["id"].categories == (
        3,
        2**53 + 1,
    )


def test_files_that_are_read_as_one_have_one_currency(tmp_path):
    for name, reward in {"a": "$3", "b": "4", "c": "$5", "d": "¥300"}.items():
        (tmp_path / f"{name}.csv").write_text(f"x,a,r\n1,{name},{reward}\n", "utf-8")
    paths, names = sorted(tmp_path.iterdir()), {"observation": "x", "action": "a", "reward": "r"}
    assert atk.read_dataset(paths[:3], **names).returns.tolist() == [3, 4, 5]
    with pytest.raises(ValueError, match=r"d\.csv', line 2, column 'r': '¥300' is in another"):
        atk.read_dataset(paths, **names)


def test_ids_and_flags_survive_what_pandas_does_to_them(read):
    names = {"observation": "x", "action": "a", "reward": "r", "propensity": None}
    data = read("x,a,r\n1.0,a,1\n,b,0\n2.0,a,0\n", categorical="x", **names)
    assert data.spec.observation["x"].categories == ("", "1", "2")
    frame = pd.DataFrame({"x": pd.cut([1, 9], [0, 5, 10]), "a": [0, 1], "r": 0})
    data = atk.read_dataset(frame.assign(on=[[1, 0], [0, 1]]), action_mask="on", **names)
    assert data.spec.observation["x"].categories == ("(0, 5]", "(5, 10]")
    assert data.steps.action_mask.tolist() == [[1, 0], [0, 1]]
    data = atk.read_dataset(frame.assign(a=[[2, 0], [0, 1]]), **names)
    assert data.spec.action == ArraySpec((2,), "int64", 0, [2, 1], True)


def test_a_missing_reward_is_filled_in_or_dropped(read):
    text = CLEAN.replace("hat,1", "hat,")
    assert read(text, missing_reward=-1).returns.tolist() == [-1, 0, 0]
    data = read(text, missing_reward="drop")
    assert (data.steps.propensity.tolist(), data.steps.action.tolist()) == ([0.5, 0.125], [0, 1])


def test_interleaved_episodes_are_sorted_out():
    frame = pd.DataFrame(
        {
            "who": [*"abab", "a"],
            "x": [1, 2, 3, 4, 5],
            "a": 0,
            "r": [1, 2, 3, 4, 5],
            "end": [0, 0, 0, 1, 0],
        }
    )
    names = {"observation": "x", "action": "a", "reward": "r"}
    data = atk.read_dataset(frame, episode="who", terminated="end", **names)
    assert data.steps.observation["x"].tolist() == [1, 3, 5, 2, 4]
    assert data.steps.following.tolist() == [1, 2, -1, 4, -1]
    assert (data.steps.terminated.tolist(), data.returns.tolist()) == ([0, 0, 0, 0, 1], [9, 6])
    assert atk.read_dataset(frame, episode="who", **names).steps.terminated.tolist() == [
        0,
        0,
        1,
        0,
        1,
    ]
    assert atk.read_dataset(frame, truncated="end", **names).returns.tolist() == [10, 5]
    with pytest.raises(ValueError, match=r"row 3, counted from 0, column 'who': .* order in time"):
        atk.read_dataset(frame[::-1], episode="who", terminated="end", **names)


def test_masks_and_features_go_by_the_actions_names(read):
    text = "x,a,r,on,cost_b,cost_a,cost_c\n1,b,0,c|b,2,1,3\n2,a,1,a,5,4,6\n"
    names = {"observation": "*", "action": "a", "reward": "r", "propensity": None}
    arms = pd.DataFrame({"a": [*"cab"], "size": [5, 1, 3], "kind": [*"uuv"]})
    data = read(text, action_mask="on", per_arm="cost_*", arms=arms, **names)
    assert data.steps.action_mask.tolist() == [[0, 1, 1], [1, 0, 0]]
    assert data.steps.observation.keys() == {"x", "per_arm"}
    assert data.steps.observation["per_arm"][..., 0].tolist() == [[1, 2, 3], [4, 5, 6]]
    np.testing.assert_allclose(
        data.spec.arm_features.minimum, [[1, -(1.5**0.5)], [0, 0], [1, 1.5**0.5]]
    )
    with pytest.raises(ValueError, match=r"line 3, column 'on': it does not list .* 'a'"):
        read(text.replace("1,a,5", "1,b,5"), action_mask="on", **names)


def test_a_later_table_is_put_in_the_terms_of_an_earlier(read):
    spec = read(CLEAN).spec
    later = read(f"{HEADER}\n,00700,FR,1,true,hat,1,1\n7,00999,NA,1,false,hat,0,1\n")
    steps = conformed(later, spec).steps
    assert [steps.observation[x].tolist() for x in ("zip code", "country")] == [[0, 2], [3, 1]]
    assert steps.action.tolist() == [1, 1]
    for old, new, message in [
        ("hat", "cap", "it has the action 'cap', which the agent has not"),
        ("1234.5", "", "`observation/spend` is missing in some rows"),
        ("00700", "700", "has been read from log.csv as numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            conformed(read(CLEAN.replace(old, new)), spec)


def test_columns_lie_end_to_end_for_an_env():
    frame = pd.DataFrame({"b": [1.5], "a": [2.5], "push": [1], "r": [0]})
    data = atk.read_dataset(frame, observation=["b", "a"], action="push", reward="r")
    spec = atk.EnvSpec(ArraySpec((2,)), ArraySpec((), "int64", 0, 1, True))
    steps = conformed(data, spec).steps
    assert (steps.observation.tolist(), steps.action.tolist()) == ([[1.5, 2.5]], [1])
    with pytest.raises(ValueError, match="its `observation` is not 3 value"):
        conformed(data, atk.EnvSpec(ArraySpec((3,)), spec.action))


def test_a_split_keeps_episodes_whole_and_is_known_again_in_a_longer_log():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"who": np.arange(300) // 3, "x": 0, "a": 1, "r": generator.random(300)})
    short, long = (
        atk.read_dataset(x, observation="x", action="a", reward="r", episode="who")
        for x in (frame[:150], frame)
    )
    rest, held = short.split(0.2, seed=1)
    assert (len(rest), len(held), len(held.returns)) == (120, 30, 10)
    assert sorted([*rest.rows, *held.rows]) == list(range(150))
    assert long.unseen([rest.mark()]).rows.tolist() == [*held.rows, *range(150, 300)]
    assert len(short.unseen([long.mark()])) == 150


def test_a_table_that_cannot_fit_is_refused_before_it_is_read(read, monkeypatch):
    monkeypatch.setattr(host, "free_host_bytes", lambda: 10_000)
    monkeypatch.setattr(sources.Csv, "chunks", None)
    with pytest.raises(ValueError, match=r"has about 3,0\d\d rows, .* with under 104 rows"):
        read(CLEAN + "\n".join(ROWS * 1000))


def test_a_recording_keeps_each_last_observation():
    episodes = atk.load_episodes(path := DATA / "version-1" / "recording.npz")
    data = atk.read_dataset(path)
    assert data.returns.tolist() == [x["rewards"].sum(dtype=float) for x in episodes]
    last = data.steps.following[len(episodes[0]["rewards"]) - 1]
    np.testing.assert_equal(
        rows_of(data.steps.observation, last), rows_of(episodes[0]["observations"], -1)
    )
    with pytest.raises(ValueError, match="names its own parts"):
        atk.read_dataset(path, action="a")
