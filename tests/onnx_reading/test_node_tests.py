"""A seeded sample of the campaign in experiments/onnx_node_tests.py."""

import random

from experiments import onnx_node_tests as campaign


def test_a_sample_of_onnxs_own_tests_is_planned_and_runs(tmp_path):
    sample = random.Random(0).sample(campaign.node_tests(), 60)
    cases = filter(None, (campaign.prepared(test, tmp_path) for test in sample))
    outcomes = {
        (case[0].stem, planner.__name__): campaign.outcome(planner, *case)
        for case in cases
        for planner in (campaign.cut_in_half, campaign.sharded)
    }
    right = (campaign.PASSED, campaign.REFUSED)
    assert {key: outcome for key, outcome in outcomes.items() if outcome not in right} == {}
    assert list(outcomes.values()).count(campaign.PASSED) > 0.9 * len(outcomes) > 40
