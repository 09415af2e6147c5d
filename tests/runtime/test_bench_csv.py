"""The CSV file of `foveal bench`, as it was written and as spreadsheets save it again."""

import csv
import io
from pathlib import Path

import pytest

from foveal._cli import main
from foveal.bench import _csv
from foveal.bench._report import Row

VERSION_1 = """\
case,group,pass,peer,gpu_us,host_us,tflops,extra_mib,ratio,error,note
flux,dense,fwd,foveal,1253.41,78.155,542.362,66,1.28589,0.00235035,
flux,dense,fwd,fa3,,,,,,inf,"WRONG: out by inf, relative to float64"
flux,dense,fwd,cudnn,1611.75,107.854,421.778,66.0015,1.28589,2.2e-05,
"""
ROWS = [
    Row("flux", "dense", "fwd", "foveal", 1253.41, 78.155, 542.362, 66, 1.28589, 0.00235035),
    Row("flux", "dense", "fwd", "fa3", error=float("inf"), note="WRONG: out by inf, relative to float64"),
    Row("flux", "dense", "fwd", "cudnn", 1611.75, 107.854, 421.778, 66.0015, 1.28589, 2.2e-05),
]


def saved(change=list, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(change, csv.reader(VERSION_1.splitlines())))
    return text.getvalue()


def read(tmp_path, content):
    (tmp_path / "run.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return _csv.read(tmp_path / "run.csv")


SPELLINGS = {
    "as written": VERSION_1,
    "no last line break": VERSION_1.rstrip(),
    "a byte-order mark": "\ufeff" + saved(),
    "quoted tabs": saved(delimiter="\t", quoting=csv.QUOTE_ALL),
    "decimal commas": saved(
        lambda row: [x.replace(".", ",").replace("e-", "E-") for x in row], delimiter=";"
    ),
    "capitals": VERSION_1.replace("case,group,pass,peer,gpu_us", "Case, Group, PASS, Peer, GPU us"),
    "other columns": saved(lambda row: ["mine", *reversed(row), ""]),
    "a title and empty rows": "sep=;\nMy run;;\n\n" + saved(delimiter=";") + ";;;;;;;;;;\n\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_rows(tmp_path, name):
    assert read(tmp_path, SPELLINGS[name]) == ROWS


def test_the_published_run_opens():
    path = Path(__file__).parents[2] / "docs" / "performance.csv"
    assert len(_csv.read(path)) == len(path.read_text().splitlines()) - 1


def test_a_row_that_is_cut_anywhere_is_named(tmp_path):
    for end in range(VERSION_1.rindex("flux") + 1, len(VERSION_1) - 1):
        with pytest.raises(ValueError, match=r"line 4 \(f.*cut short"):
            read(tmp_path, VERSION_1[:end])


@pytest.mark.parametrize(
    "content, words",
    [
        (VERSION_1[: VERSION_1.index("relative")], "line 3 cannot be read"),
        (VERSION_1.replace("107.854,421.778,66.0015,1.28589,2.2e-05", "10,,,,"), "line 4 .*cut short"),
        (VERSION_1.replace("1253.41", "1253,41"), "line 2 "),
        (VERSION_1.replace("1253.41", '"1,253"'), "line 2 .*gpu_us is '1,253'.*one decimal mark"),
        (VERSION_1.replace("1253.41", "#DIV/0!"), "line 2 .*gpu_us is '#DIV/0!'"),
        (VERSION_1.replace("1.28589", "-1", 1), "line 2 .*ratio is '-1'"),
        (VERSION_1.replace("fwd,fa3", "bwd,fa3"), "line 3 .*pass is 'bwd'"),
        (VERSION_1 + "Total,,,,1,,,,,,\n", "line 5 .*group is empty"),
        (VERSION_1.splitlines()[0], "no rows"),
        (VERSION_1.encode("utf-16"), "save it as CSV UTF-8"),
    ],
    ids=range(10),
)
def test_what_cannot_be_trusted_is_named(tmp_path, content, words):
    with pytest.raises(ValueError, match=words):
        read(tmp_path, content)


def test_text_is_never_a_formula(tmp_path):
    texts = ["=1+1", "-x", "@a", "+b", "'=c", "'d", 'é, "f";\ng']
    rows = [Row(text, text, "fwd", text, note=text) for text in texts]
    _csv.Writer(text := io.StringIO()).write(rows)
    assert not [
        cell for row in csv.reader(io.StringIO(text.getvalue())) for cell in row if cell[:1] in [*"=-@+"]
    ]
    assert read(tmp_path, text.getvalue()) == rows


@pytest.mark.parametrize("flag", ["--chart", "--overview"])
def test_text_is_never_mathematics(tmp_path, flag):
    matplotlib = pytest.importorskip("matplotlib")
    names = {"flux": r"$\case$", "dense": r"$\group$", "cudnn": r"$\peer$"}
    content = VERSION_1
    for old, new in names.items():
        content = content.replace(old, new)
    read(tmp_path, content)
    chart, title = tmp_path / "run.svg", r"$3 to $4, \$5"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert (
            main(["bench", "--from-csv", str(tmp_path / "run.csv"), flag, str(chart), "--title", title]) == 0
        )
    assert f">{title}</text>" in chart.read_text() and r"$\group$" in chart.read_text()
