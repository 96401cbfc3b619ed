import numpy as np
import pytest

import jaxpot as jp

NAMES = {"smoker": ["no", "yes"], "Cough": ["none", "mild", "bad"], "die": [1, 2, 3]}


def model(evidence=None, names=NAMES):
    return jp.Model(
        [[[0, 1]]], [2, 3, 3], [np.log([[[1, 2, 4], [4, 2, 1]]])], evidence, names=names
    )


def test_evidence_by_name_and_by_number():
    observed = model({"smoker": "yes"}).observe({1: "mild", "smoker": 1}).observe({"die": "3"})
    assert observed.evidence.tolist() == [1, 1, 2]
    assert model({"smoker": -1}).observe([-1, 0, 1]).evidence.tolist() == [-1, 0, 1]
    assert {observed.names} == {model().names}


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        ({"smokes": "yes"}, "the model has no variable named 'smokes'; did you mean 'smoker'?"),
        ({"COUGH": "bad"}, "the model has no variable named 'COUGH'; did you mean 'Cough'?"),
        ({"smoker": "true"}, "'smoker' has no state named 'true'; it has 'no', 'yes'"),
        ({"smoker": 2}, "'smoker' has 2 states, so none has the number 2"),
        ({"smoker": "no"}, "variable 'smoker' is observed in states 'yes' and 'no'"),
        ({"die": 1}, "'die' has a state named '1' whose number is 0, so the integer 1 is ambig"),
    ],
)
def test_refused_evidence(evidence, message):
    with pytest.raises(ValueError) as caught:
        model({"smoker": "yes"}).observe(evidence)
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (None, "the model has no names"),
        (["a", "b", "c"], "expected names as a mapping"),
        ({"smoker": ["no", "yes"]}, "1 variables are named, but there are 3"),
        (NAMES | {"die": [1, 2]}, "variable 'die' has 3 states, but 2 are named"),
        (NAMES | {"die": [1, 2, "1"]}, "two of the states of 'die' are named '1'"),
        (NAMES | {"die": "abc"}, "expected a list of names for the states of 'die'"),
    ],
)
def test_refused_names(names, message):
    with pytest.raises(ValueError, match=message):
        model({"smoker": "yes"}, names)


def test_a_query_file_may_hold_names(tmp_path):
    (tmp_path / "q").write_text("2 die 0 # the last and the first")
    assert jp.read_query(tmp_path / "q", model()).tolist() == [2, 0]


def test_marginals_by_name():
    solution = jp.infer(model({"Cough": "none"}))
    assert solution.marginal("smoker") == pytest.approx({"no": 0.8, "yes": 0.2})
    with pytest.raises(ValueError, match="did you mean 'smoker'"):
        solution.marginal("smoke")
    with pytest.raises(ValueError, match="no names"):
        jp.infer(model(names=None)).marginal(0)


def test_most_probable_states_by_name():
    observed = model({"die": "2", "smoker": "yes"})
    assert jp.infer_most_probable(observed).assignment == {
        "smoker": "yes",
        "Cough": "bad",
        "die": "2",
    }
    assert jp.infer_marginal_map(observed, ["die", 1]).assignment == {"die": "2", "Cough": "bad"}
    with pytest.raises(ValueError, match="no names"):
        _ = jp.infer_most_probable(model(names=None)).assignment
