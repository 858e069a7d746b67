"""The examples, and the code in the README and the manual, run as written."""

import collections
import contextlib
import math
import re
import shlex
import shutil
import sys
import textwrap

import nbclient
import nbformat
import pytest

from tests.commands import borrowed, command
from tests.forking import forked
from tests.helpers import ROOT
from tests.outsiders import as_a_user, serving

PAGES = {
    str(path.relative_to(ROOT)).removeprefix("docs/"): path
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
# The pages whose Python needs the commands before it, and is needed by those after it.
IN_TURN = "tutorials/from-logs.md", "tutorials/production.md"
# The examples that the manual imports.
MODULES = "bit_flipping", "inventory", "offers"
# These run as long as they say, and with XLA. The others' long runs are cut to just past a warm-up.
IN_FULL = [page for page in PAGES if page.startswith("tutorials/")]
FEW_STEPS = "1100"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def copy_modules(folder):
    for name in MODULES:
        shutil.copy(ROOT / "examples" / f"{name}.py", folder)


def commands(page):
    """Returns the words after `python`."""
    found = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGES[page].read_text(), re.DOTALL):
        lines = re.findall(r"^agents-tk .*", text.replace("\\\n", ""), re.M) * (language == "sh")
        found += [["-m", "agents_tk", *shlex.split(x, comments=True)[1:]] for x in lines]
        found += [["-c", text]] if page in IN_TURN and language == "python" else []
    return found


def run_script(code, folder, in_full=False):
    if not in_full:
        code = re.sub(r"((?:fit\(|steps\b).*?)\b\d+_000\b", rf"\g<1>{FEW_STEPS}", code)
    with borrowed(["script.py"], folder, xla=in_full):
        sys.path.insert(0, str(folder))
        exec(code, {"__name__": "__main__"})


def mean_return(output):
    return float(re.search(r"mean return (\S+)", output)[1])


@pytest.mark.slow
def test_the_quickstart_learns_with_none_of_the_tests_savings(tmp_path):
    assert mean_return(as_a_user(ROOT / "examples/quickstart.py", cwd=tmp_path).stdout) >= 475


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in ROOT.glob("examples/*.py")} - {*MODULES, "quickstart"})
)
def test_example_runs_and_prints_a_return(name, tmp_path, capsys):
    """`benchmarks/example_scores.py` runs them in full, and holds each to a score."""
    run_script((ROOT / "examples" / f"{name}.py").read_text(), tmp_path)
    assert math.isfinite(mean_return(capsys.readouterr().out))


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python") and x not in IN_TURN])
def test_python_blocks_run_and_write_what_they_name(page, tmp_path, capsys):
    code = "\n".join(blocks(page, "python"))
    copy_modules(tmp_path)
    run_script(code, tmp_path, page in IN_FULL)
    named = re.findall(r'"(models/\w+|\w+\.keras)"', code)
    assert all((tmp_path / path).exists() for path in named)
    if page == "tutorials/first-policy.md":
        assert float(re.search(r"The export earned (\S+)", capsys.readouterr().out)[1]) >= 475


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_run(page, tmp_path):
    """A server gets free ports, and the lines after it get its address."""
    output, addresses = "", {}
    copy_modules(tmp_path)
    with contextlib.ExitStack() as servers:
        for words in commands(page):
            if words[2:3] == ["serve"]:
                server = servers.enter_context(serving(tmp_path / words[3], *words[4:-1]))
                addresses = {"127.0.0.1:8501": server.rest.split("/")[2]}
                continue
            for usual, actual in addresses.items():
                words = [word.replace(usual, actual) for word in words]
            if words[0] == "-c":
                output += forked(*words, cwd=tmp_path).stdout
            else:
                # Which episodes a canary gets is left to chance, and so is what `drift` finds.
                check, xla = words[2] != "drift", page in (*IN_FULL, "README.md")
                output += command(*words[2:], cwd=tmp_path, check=check, xla=xla).stdout
    if page == "tutorials/from-logs.md":
        assert "runs/offers is better than logged" in output
        assert "Version 1 is live.\n007\n" in output
        assert (tmp_path / "models/offers/staged/2").exists()
        return
    assert output
    if page == "tutorials/production.md":
        assert re.search(
            r"Version 2: \d+ decisions.*\n1 +live +canary .*\n2 +withdrawn", output, re.S
        )
    if page == "tutorials/own-env.md":
        assert "runs/shop is better than inventory:base_stock" in output


def test_the_tutorial_quotes_its_example_as_it_is():
    quotes = blocks("tutorials/own-env.md", "py")
    assert quotes
    example = (ROOT / "examples/inventory.py").read_text()
    for quote in quotes:
        assert any(textwrap.indent(quote, " " * depth) in example for depth in (0, 4, 8))


@pytest.mark.slow
def test_the_notebook_runs_quietly_and_beats_its_rule(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # It would keep pictures out of the cells.
    notebook = nbformat.read(ROOT / "examples/thermostat.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    assert "learnt is better than thermostat" in text
    assert "tensorflow" not in text
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(text):
    """Returns the names that GitHub gives to a page's headings."""
    names, counts = set(), collections.Counter()
    for heading in re.findall(r"^#+ +(.*?) *$", prose(text), re.MULTILINE):
        shown = re.sub(r"\]\(.*?\)", "", heading)
        name = re.sub(r"[^\w -]", "", shown.lower()).replace(" ", "-")
        names.add(f"{name}-{counts[name]}" if counts[name] else name)
        counts[name] += 1
    return names


def broken_links(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        path = page.parent / file if file else page
        return path.exists() and (not anchor or anchor in anchors(path.read_text()))

    links = re.findall(r"\]\(([^)]+)\)", prose(page.read_text()))
    return [link for link in links if not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert broken_links(PAGES[page]) == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    good = ["a.md", "#whats-in-fit_one", "a.md#twice", "#twice-1"]
    bad = ["b.md", "#comment", "a.md#twice-2"]
    text = "# What's in `fit_one`?\n## Twice\n## [Twice](a.md)\n```\n# comment\n```\n"
    (tmp_path / "a.md").write_text(text + " ".join(f"[a]({link})" for link in good + bad))
    assert broken_links(tmp_path / "a.md") == bad
