"""The least config, the shipped ones, and odd values to give any key."""

from tests.support.needs import CHECKOUT

REQUIRED = "model: {path: m}\ndata: {train: t.jsonl}\n"
SHIPPED = sorted((CHECKOUT / "config").rglob("*.yaml"))
ODD_VALUES = [
    *(
        "0",
        "-1",
        "3",
        "1e-5",
        "1e3",
        "0.5",
        "1e999",
        "9" * 400,
        "007",
        "8:00:00",
        "64G",
        "no",
        "On",
    ),
    *("true", "null", "~", "''", "auto", "a b", "实验", "~/x", "'a: b'", "x" * 300, "'8'", "h100"),
    *(
        "[]",
        "[1, 2]",
        "[a, b]",
        "[[1]]",
        "[null]",
        "{}",
        "{a: 1}",
        "{1: [2]}",
        "{path: p}",
        '"\\0"',
    ),
    *("!!int ''", "!!float x", '"\\U99999999"', '"\\ud800"', "9" * 400 + "h", "{low: 1, high: 2}"),
]
