"""Wildcards, as users of ComfyUI and Forge write them."""

import contextlib
import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zimage.errors import InputError
from zimage.request.folders import NamedFiles
from zimage.request.request import Request
from zimage.request.wildcards import Wildcards, folder
from zimage.request.wildcards.syntax import Options, escaped

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
FILES = {
    "animals.txt": "\ufeff# pets\r\ncat \r\n\r\n{big|small} dog\r\n",
    "Colours/Warm.TXT": "red\n0::never",
    "Colours/cold_ones.txt": "blue",
    "loop.txt": "__loop__",
    "twice.txt": "{__twice__|__twice__}{__twice__}",
    "wide.txt": "__empty options__" * 40,
    "empty options.txt": "{|}" * 40,
    "long.txt": "a" * 60_000,
    "broken.txt": "{a|b",
    "blank.txt": "# nothing\n",
    "loras/film.safetensors": "",
    "../outside.txt": "secret",
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("wildcards") / "inside"
    for name, text in FILES.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(text.encode())
    return path


@pytest.fixture
def wildcards(path):
    return Wildcards(path, NamedFiles("loras", (path / "loras",)))


def prompts(wildcards, prompt, seeds=60):
    return [wildcards.expanded(Request(prompt=prompt, seed=seed)).prompt for seed in range(seeds)]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a {red|blue} hat", {"a red hat", "a blue hat"}),
        ("a{ {dark|pale} red|} hat", {"a dark red hat", "a pale red hat", "a hat"}),
        ("{0::a|1.5::b|c}", {"b", "c"}),
        ("{2$$a|b}", {"a,b", "b,a"}),
        ("{9$$ and $$a|b}", {"a and b", "b and a"}),
        ("{0-1$$a|b}{-1$$c}", {"c", "ac", "bc"}),
        ("{1-$$$$a|b}", {"a", "b", "ab", "ba"}),
        ("__animals__", {"cat", "big dog", "small dog"}),
        (r"__warm__ __COLOURS\warm__ __**/cold_ones__", {"red red blue"}),
        ("{2$$__colours/*__}", {"red,blue", "blue,red"}),
        (r"\{a\|b\} \_\_c\_\_ \(d\) #f00 a|b 5% $5 {!|!}", {r"{a|b} __c__ \(d\) #f00 a|b 5% $5 !"}),
    ],
)
def test_each_form_gives_all_its_prompts_and_no_other(wildcards, prompt, expected):
    assert set(prompts(wildcards, prompt)) == expected


def test_a_seed_picks_the_same_in_every_release(wildcards):
    assert prompts(wildcards, "{a|b|c|d}{2$$$$e|f|g} __animals__", 3) == ["bef cat", "bge big dog", "bgf cat"]


def test_weights_set_the_odds_of_each_pick():
    options, generator = Options([(1, ["a"]), (6, ["b"]), (3, ["c"])]), random.Random(0)
    counts = Counter("".join(item for [item] in options.pick(2, generator)) for _ in range(4000))
    odds = {"ab": 0.1 * 6 / 9, "ac": 0.1 * 3 / 9, "ba": 0.6 / 4, "bc": 0.6 * 3 / 4, "ca": 0.3 / 7, "cb": 0.3 * 6 / 7}
    assert {pair: count / 4000 for pair, count in counts.items()} == pytest.approx(odds, abs=0.02)


def test_only_a_picked_tag_loads_its_lora_and_the_negative_prompt_is_expanded(wildcards):
    request = Request(prompt="a{ <lora:film:0.5>|}", negative_prompt="{x|x}")
    drawn = [wildcards.expanded(request.nth(index)) for index in range(9)]
    assert {(each.prompt, each.negative_prompt, len(each.loras or ())) for each in drawn} == {
        ("a", "x", 0),
        ("a", "x", 1),
    }


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        *((prompt, "is no wildcard") for prompt in ("a}", "${a=b}", "%{a$$b}", "{@a|b}", "__~a__", "__{a|b}__")),
        ("{a|b", "no closing brace"),
        ("{0::a}", "nothing to pick"),
        ("{3-2$$a|b}", "nothing to pick"),
        ("__animls__", "the nearest is __animals__"),
        ("__../outside__", "has no .txt file"),
        ("__blank__", "no line to pick"),
        ("__broken__", "in the file of __broken__"),
        ("__loop__", "names itself"),
        ("__twice__", "names itself"),
        ("__wide__", "more than 1,000 picks"),
        ("__long____long__", "more than 100,000 characters"),
        pytest.param("{" * 50_000, "more than 30 deep", id="deep"),
    ],
)
def test_what_is_not_known_or_has_no_end_is_refused(wildcards, prompt, message):
    with pytest.raises(InputError, match=message):
        prompts(wildcards, prompt, 1)


def test_files_need_a_folder_and_have_a_limit(wildcards, monkeypatch):
    with pytest.raises(InputError, match="give --wildcards FOLDER"):
        prompts(Wildcards(None, wildcards.loras), "__animals__")
    monkeypatch.setattr(folder, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match="come to more than"):
        prompts(wildcards, "__long__ __lon*__")
    monkeypatch.setattr(folder, "MAX_LINES", 3)
    with pytest.raises(InputError, match="or 3 lines"):
        prompts(Wildcards(wildcards.folder.path, wildcards.loras), "__animals__")


SIGNS = st.lists(st.sampled_from([*"{}|\\_$%:~!@-2a \n", "__", "$$", "::", "animals"]), max_size=12).map("".join)


@seeded
@given(SIGNS)
def test_any_signs_are_expanded_or_refused_and_escaped_ones_stay(wildcards, text):
    with contextlib.suppress(InputError):
        assert prompts(wildcards, text, 2) == prompts(wildcards, text, 2)
    assert prompts(wildcards, f"{escaped(text)}{{{escaped(text)}}}", 1) == [text * 2]
