import numpy as np
import pytest
from data_specs import stacked, takes

from edge8.calibration.data.read import DataOptions, read_samples
from edge8.exporters.errors import Edge8Error
from edge8.exporters.sources.source import Forward

CLEAN = "a,b,label\n1.5,-2,1\n1234.25,0.125,0\n"


def write(folder, text, name="table.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.upper(),
        "Measurements, March 2024\n\n" + CLEAN,
        "Export;;\n2024;;\n;;\na;b;label\n1,5;−2;1\n;;\n1.234,25;0,125;0\n\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        'a,b,label\n"1,5",-2,1\n"1234,25","0,125",0\n',
        'a, b, Label,,\n1.5, -2, 1,,\n"1,234.25", 1.25E-01, 0.0,,\n',
        ",a,b,label\n0,1.5,-2,1\n1,1234.25,0.125,0\n",
        "ID,class,a,b\nr1,1,1.5,-2\nID,class,a,b\nr2,0,1234.25,0.125\n",
        CLEAN.replace("label", "y"),
        "a,b,Remarks,label\n1.5,-2,checked,1\n1234.25,0.125,,0\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    samples = read_samples(write(tmp_path, text), takes(1, 2))
    assert stacked(samples).tolist() == [[1.5, -2], [1234.25, 0.125]]
    assert samples.labels.tolist() == [1, 0]
    assert [name.lower() for name in samples.preprocessing["columns"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("1.5,2\n3,4\n", {}),
        ("Title\n1.5,2\n3,4\n", {}),
        ("0,1\n1.5,2\n3,4\n", {}),
        ("x,y\n1.5,2\n3,4\n", {}),
        ("a;b\n1,500;2\n3;4\n", {"decimal": "comma"}),
        ("# a b c\n1.5 2 9\n3 4 9\n", {"columns": ("a", "b")}),
        ('"a" "b"\n"1" 1.5 2\n"2" 3 4\n', {"columns": ("a", "b")}),
        ("a,id,b\n1.5,101,2\n3,102,4\n", {}),
        ("400,410\n1.5,2\n3,4\n", {"header": True}),
        ("who,a,b,kind\nann,1.5,2,p\nbo,3,4,q\n", {"skip_columns": ["Who"], "label_column": "4"}),
    ],
)
def test_tables_without_labels(tmp_path, text, flags):
    samples = read_samples(write(tmp_path, text), takes(1, 2), DataOptions(**flags))
    assert (stacked(samples).tolist(), samples.labels) == ([[1.5, 2], [3, 4]], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1.234;2\n", r"line 2: 1\.234 could be .*--decimal"),
        ("a;b\n1,5;2\n2.5;3\n", r"line 3, a: '2\.5' is not"),
        ("a,b\n1,\n3,4\n5,6\n", "line 2, b: it is empty"),
        ("1,\n3,4\n5,6\n", "line 1, column 2: it is empty"),
        ("a,b\n1,2\n3,NaN\n", "line 3, b: 'NaN' is not a finite number"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has more cells"),
        ("a,b,c\n1,2,3\n", r"3 columns of features \(a, b, c\), and the model takes 2"),
        ("id,a,b\n1,1,2\nTotal,1,2\n", r"line 3 \(Total\)"),
        ("a,b\nNaN,n/a\n1,2\n", "line 2, a: 'NaN'"),
        ("a,b,label\nm,kg,-\n1,2,0\n", "line 2, a: 'm'"),
        ("id,a\n101,0.5\n102,0.25\n", r"1 columns? of features \(a\), and the model takes 2"),
        ("a,b\n", "no rows"),
        ("\n", "it is empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_faulty_tables(tmp_path, text, message):
    with pytest.raises(Edge8Error, match=rf"table\.csv: .*{message}"):
        read_samples(write(tmp_path, text), takes(1, 2))


def test_headings_that_are_numbers_are_asked_about(tmp_path):
    path = write(tmp_path, "400,410,420\n" + "0.5,0.25,0.75\n0.25,0.5,0.5\n" * 3)
    with pytest.raises(Edge8Error, match="--header or --no-header"):
        read_samples(path, takes(1, 3))
    counts = [len(read_samples(path, takes(1, 3), DataOptions(header=h))) for h in (True, False)]
    assert counts == [6, 7]


def test_one_column_with_decimal_commas(tmp_path):
    samples = read_samples(
        write(tmp_path, "a\n1,5\n2,5\n"), takes(1, 1), DataOptions(decimal="comma")
    )
    assert stacked(samples).tolist() == [[1.5], [2.5]]


def test_validation_columns_follow_the_calibration_table(tmp_path):
    first = read_samples(write(tmp_path, CLEAN), takes(1, 2))
    second = read_samples(write(tmp_path, "B,A\n1,2\n", "other.csv"), takes(1, 2), like=first)
    assert stacked(second).tolist() == [[2, 1]]


def labelled(folder, text, names=("a.npy", "b.npy", "ç.npy")):
    for name in names:
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / "data" / name, np.ones(2))
    labels = write(folder, text, "labels.csv")
    return read_samples(folder / "data", takes(1, 2), labels=labels).labels.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nb.npy,0\nç.npy,12\na.npy,7\nunused.npy,1\n",
        "\ufeffMy labels;\r\n\r\nLABEL;File\r\n7,0;A.NPY\r\n;\r\n0;b.npy\r\n12;c\u0327.npy\r\n",
        "C:\\data\\b.npy,0\n./a.npy,7\ndata/ç.npy,12\n",
        "b 0\na 7\nç 12\n",
        ",file,size,label\n0,a.npy,3,7\n1,b.npy,3,0\n2,ç.npy,3,12\n",
        "7\n0\n\n12",
        "Labels of March\nlabel\n7\n0\n12\n",
        "7.000000e+00\n0.000000e+00\n1.200000e+01\n",
    ],
)
def test_labels_as_people_save_them(tmp_path, text):
    assert labelled(tmp_path, text) == [7, 0, 12]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n2\n", "2 labels for 3 samples"),
        ("file,label\na.npy,1\nb.npy,2\n", r"no label for ç\.npy"),
        ("a.npy,1\na.npy,2\n", r"a\.npy several labels"),
        ("file,label\na.npy,cat\nb.npy,dog\n", "line 2: 'cat' is not a class number"),
        ("file,label\na.npy,none\nb.npy,1\n", "line 2: 'none' is not a class number"),
        ("1\n2.5\n3\n", r"line 2: '2\.5' is not a class number"),
    ],
)
def test_labels_that_do_not_match(tmp_path, text, message):
    with pytest.raises(Edge8Error, match=rf"labels\.csv: .*{message}"):
        labelled(tmp_path, text)


def test_labels_that_could_belong_to_either_file(tmp_path):
    with pytest.raises(Edge8Error, match="sort differently"):
        labelled(tmp_path / "order", "0\n1\n", ["2.npy", "10.npy"])
    with pytest.raises(Edge8Error, match="fits both"):
        labelled(tmp_path / "name", "x.npy,1\n", ["a/x.npy", "b/x.npy"])


@pytest.mark.parametrize("labels", [[2, 0], [[2.0], [0.0]], [[0, 0, 1], [1, 0, 0]]])
def test_labels_in_arrays(tmp_path, labels):
    np.save(tmp_path / "labels.npy", labels)
    samples = read_samples(np.ones((2, 3)), takes(1, 3), labels=tmp_path / "labels.npy")
    assert (samples.labels.tolist(), samples.files) == ([2, 0], (tmp_path / "labels.npy",))


@pytest.fixture
def tokenized(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = {"[UNK]": 0, "good": 1, "bad": 2, "film": 3, "[PAD]": 4}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = write(tmp_path, "\ufeffgood film\r\n\r\nbad bad bad film\r\n", "lines.txt")

    def read(expects):
        samples = read_samples(text, expects, DataOptions(tokenizer=tmp_path))
        assert samples.names == ["line 1", "line 3"]
        return [{name: array.tolist() for name, array in feed.items()} for feed in samples]

    return read


def test_text_is_padded_and_cut_to_a_fixed_length(tokenized):
    expects = takes(1, 3, dtype="i4", name="input_mask") + takes(1, 3, dtype="i8", name="tokens")
    assert tokenized(expects) == [
        {"input_mask": [1, 1, 0], "tokens": [1, 3, 4]},
        {"input_mask": [1, 1, 1], "tokens": [2, 2, 2]},
    ]


def test_text_keeps_its_length_for_a_module(tokenized):
    assert tokenized(Forward(("input_ids", "attention_mask", "labels"), 0)) == [
        {"input_ids": [1, 3], "attention_mask": [1, 1]},
        {"input_ids": [2, 2, 2, 3], "attention_mask": [1, 1, 1, 1]},
    ]


def test_text_needs_a_tokenizer_on_disk(tmp_path):
    text, expects = write(tmp_path, "good film\n", "lines.txt"), takes(1, 3, dtype="i8")
    with pytest.raises(Edge8Error, match="Give --tokenizer"):
        read_samples(text, expects)
    with pytest.raises(Edge8Error, match="downloads nothing"):
        read_samples(text, expects, DataOptions(tokenizer="some/name"))
