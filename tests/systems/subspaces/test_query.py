from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain import UsageError
from jaxtrain.systems.subspaces.query import parse_query
from jaxtrain.systems.subspaces.reports import conjunctions

CLASSES = ("Male", "Bald", "No Finding", "Wearing_Hat", "sand", "knot", "black and white")
ROWS = np.array(list(product((False, True), repeat=len(CLASSES))))
MALE, BALD, HEALTHY, HAT, SAND, KNOT, GREY = ROWS.T


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Male and not (Bald or Wearing_Hat)", MALE & ~(BALD | HAT)),
        ("not Male and Bald or sand", (~MALE & BALD) | SAND),
        ("sand and knot", SAND & KNOT),
        ("NOT No Finding\tAND wearing hat", ~HEALTHY & HAT),
        ("not('black and white')", ~GREY),
    ],
)
def test_meaning(text, expected):
    np.testing.assert_array_equal(parse_query(text, CLASSES).holds(ROWS, CLASSES), expected)


formulas = st.recursive(
    st.sampled_from("abc"),
    lambda inner: st.one_of(
        inner.map("not {}".format),
        inner.map("({})".format),
        st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner),
    ),
)


@given(formulas)
def test_precedence_is_pythons(text):
    rows = list(product((False, True), repeat=3))
    expected = [eval(text, dict(zip("abc", row, strict=True))) for row in rows]
    assert parse_query(text, "abc").holds(np.array(rows), "abc").tolist() == expected


@pytest.mark.parametrize(
    ("text", "marks", "advice"),
    [
        ("Male and Balt", "         ^^^^", "Did you mean 'Bald'?"),
        ("Male and", "        ^", "missing at the end"),
        ("Male or and Bald", "        ^^^", "missing before 'and'"),
        ("not (Male or Bald", "    ^", "never closed"),
        ("Male)", "    ^", "closes nothing"),
        ("Male Bald", "^^^^^^^^^", "Put 'and' or 'or' between"),
        ("(Male not Bald)", "      ^^^", "'and' or 'or' is missing"),
        ("Male&Bald", "^^^^^^^^^", "the words and, or and not"),
        ("black and white", "^^^^^", "in quotes"),
        ('"Male', "^^^^^", "never closed"),
        ("(" * 999, " " * 101 + "^", "nested"),
    ],
)
def test_a_bad_query_is_pointed_at(text, marks, advice):
    with pytest.raises(UsageError) as error:
        parse_query(text, CLASSES)
    _, shown, under, message = str(error.value).split("\n")
    assert (shown, under) == (f"  {text}", f"  {marks}")
    assert advice in message


def test_the_benchmark_has_every_conjunction_of_five_labels_and_the_short_ones_of_more():
    assert [len(set(conjunctions(count))) for count in (5, 15, 1000)] == [242, 450, 2000]
