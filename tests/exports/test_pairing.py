from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.config.stages import PairSet
from rollmill.core.records import Credit, Grade, Sample
from rollmill.rollout.groups import ScoredSample, choose_pairs


def group(*members, draft_correct=None):
    """Each member is (text, score), then optionally a mapping of finish_reason, status or verdict."""
    candidates = []
    for index, (text, score, *more) in enumerate(members):
        extra = dict(*more)
        ids = {"task_id": "t", "stage": "s", "group_id": "g", "sample_id": f"g-{index}"}
        ending = extra.pop("finish_reason", "stop")
        sample = Sample(
            **ids, index=index, temperature=1, model="", cache_key="", text=text, finish_reason=ending
        )
        credit = Credit(**ids, reward=score, value=score, draft_id=None, leaves=[])
        candidates.append(ScoredSample(sample, Grade(**ids, **extra), credit, score, draft_correct))
    return candidates


def texts(candidates, seed=0, **rules):
    pairs = choose_pairs(candidates, PairSet(name="p", stage="s", **rules), seed)
    return [(chosen.text, rejected.text) for chosen, rejected in pairs]


MEMBERS = st.tuples(
    st.sampled_from(["", " ", "a", "a\n", "b", "c", "d"]),
    st.sampled_from([0, 0.25, 0.5, 1]),
    st.fixed_dictionaries({"finish_reason": st.sampled_from(["stop", "stop", "length"])}),
)


@given(st.lists(MEMBERS, max_size=7), st.integers(1, 3), st.sampled_from(["lowest", "hardest", "random"]))
def test_every_pair_is_eligible_and_a_group_with_one_yields_one(members, cap, rejected):
    candidates = group(*members)
    eligible = [
        (a, b)
        for a in candidates
        for b in candidates
        if a.score > b.score and a.text and a.sample.finish_reason == "stop" and a.text != b.text
    ]
    pairs = choose_pairs(candidates, PairSet(name="p", stage="s", max_per_group=cap, rejected=rejected), 0)
    assert all(pair in eligible for pair in pairs)
    assert len(pairs) == min(cap, len({frozenset((a.text, b.text)) for a, b in eligible}))
    assert len({frozenset((a.text, b.text)) for a, b in pairs}) == len(pairs)


def test_min_margin_is_inclusive_despite_rounding():
    candidates = group(("a", 0.3), ("b", 0.1), ("c", 0.2))
    assert texts(candidates, min_margin=0.2) == [("a", "b")]


def test_choices_of_the_rejected_side():
    candidates = group(
        ("SELECT a FROM t", 1, {"status": "ok"}),
        ("SELECT b FROM t", 0.5, {"status": "ok"}),
        ("nothing alike", 0, {"status": "ok"}),
        ("SELECT FROM", 0.25, {"status": "error"}),
    )

    def first(rejected, seed=0):
        return texts(candidates, seed, rejected=rejected)[0][1]

    assert first("lowest") == "nothing alike"
    assert first("hardest") == "SELECT b FROM t"
    assert first("errors_first") == "SELECT FROM"
    assert len({first("random", seed) for seed in range(30)}) == 3
    assert first("random", 7) == first("random", 7)


def test_an_empty_reply_is_rejected_only_for_want_of_another():
    assert texts(group(("a", 1), ("", 0), ("b", 0.5)), max_per_group=1) == [("a", "b")]
    assert texts(group(("a", 1), ("", 0))) == [("a", "")]


def test_an_overflowed_prompt_is_no_reply_to_reject():
    assert texts(group(("a", 1), ("", 0, {"finish_reason": "context"}))) == []


def test_a_chosen_verdict_must_be_true_of_the_draft():
    members = [("lucky", 1, {"verdict": "correct"}), ("true", 0.5, {"verdict": "incorrect"}), ("mute", 0)]
    assert texts(group(*members, draft_correct=False)) == [("true", "mute")]
    unchecked = texts(group(*members, draft_correct=False), true_verdict=False, max_per_group=1)
    assert unchecked == [("lucky", "mute")]


def test_critiques_that_give_no_verdicts_are_paired_by_their_scores():
    assert texts(group(("helpful", 1), ("idle", 0), draft_correct=False)) == [("helpful", "idle")]
