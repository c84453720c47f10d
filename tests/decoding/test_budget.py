"""The budget on a simulated machine, so that no test reads a clock."""

import random
from functools import partial
from itertools import count

import numpy as np
import pytest

from leadout.decoding.budget import Budget, CostCurve
from leadout.decoding.drafting import expected_accepted
from leadout.decoding.protocols import ROOT, DraftToken


def machine(rows):
    """Bound by memory up to five rows, and by arithmetic beyond."""
    return max(0.015 + 0.0002 * rows, 0.0032 * rows)


def experts(rows):
    """No row is free, and each is cheaper than the one before."""
    return 0.02 * np.interp(rows, (1, 2, 4, 8, 16, 256), (1, 1.33, 1.73, 2.13, 2.45, 30))


def curve(machine=machine):
    return CostCurve({rows: machine(rows) for rows in (1, 2, 4, 6, 8, 12, 20)})


def offer(claimed):
    return (DraftToken(0, depth - 1, claimed ** (depth + 1), "history") for depth in range(100))


def simulate(
    budget,
    *,
    requests,
    claimed,
    real,
    steps=1500,
    drafting_seconds=0.001,
    call_seconds=0.0,
    machine=machine,
    noise=0,
):
    """The speed against plain decoding."""
    generator, tokens, seconds = random.Random(0), 0, 0.0
    for _ in range(steps):
        rows, accepted = requests, 0
        if budget.wants_drafts(requests):
            asked = budget.reach(requests)
            drafts = budget.choose([offer(claimed) for _ in range(asked)], requests)
            for draft in drafts:
                rows += len(draft)
                accepted += next((i for i in range(len(draft)) if generator.random() > real), len(draft))
            drafting = call_seconds + drafting_seconds * asked
            budget.record_drafts(drafts, accepted, requests, drafting)
            seconds += drafting
        budget.costs.observe(rows, machine(rows) * generator.lognormvariate(0, noise))
        tokens, seconds = tokens + requests + accepted, seconds + machine(rows)
    return tokens / seconds / (requests / machine(requests))


@pytest.mark.parametrize("skill", [0.5, 0.8, 0.95])
def test_it_finds_nearly_the_best_draft_length(skill):
    best = max(
        sum(skill**i for i in range(rows)) / (machine(rows) + 0.001) * machine(1) for rows in range(1, 40)
    )
    assert simulate(Budget(curve()), requests=1, claimed=skill, real=skill) > 0.94 * best


def test_a_confident_but_useless_drafter_costs_almost_nothing():
    assert simulate(Budget(curve()), requests=1, claimed=0.95, real=0.0, drafting_seconds=0.004) > 0.98


@pytest.mark.parametrize("plain_steps", [1.5, 2, 4])
def test_a_good_drafter_that_is_too_slow_is_rested_too(plain_steps):
    slow = plain_steps * machine(1)
    budget = Budget(curve())
    run = partial(simulate, budget, requests=1, claimed=0.6, real=0.6, drafting_seconds=slow)
    while_rests_grow, afterwards = run(), run()
    assert while_rests_grow > 0.95
    assert afterwards > 0.98


@pytest.mark.parametrize(
    ("milliseconds", "skill", "least"),
    [((19, 46, 68, 91, 91, 165), 0.6, 0.97), ((19, 38, 39, 40, 41, 50), 0.9, 3)],
)
def test_where_the_second_row_costs_most_only_drafts_that_repay_it_go_on(milliseconds, skill, least):
    def humped(rows):
        return np.interp(rows, (1, 2, 4, 6, 8, 20, 200), (*milliseconds, 10 * milliseconds[-1])) / 1000

    assert simulate(Budget(curve(humped)), requests=1, claimed=skill, real=skill, machine=humped) > least


def test_drafting_yields_to_load_and_returns_after_it():
    budget = Budget(curve())
    speeds = [simulate(budget, requests=n, claimed=0.8, real=0.8) for n in (1, 2, 16, 64, 1)]
    assert min(speeds) > 0.98
    assert speeds[1] > 1.3
    assert min(speeds[0], speeds[-1]) > 2.5


def test_a_losing_drafter_is_tried_on_few_requests_and_a_paying_one_on_all():
    budget = Budget(curve())
    simulate(budget, requests=16, claimed=0.8, real=0.8, steps=200)
    assert budget.reach(16) == 2
    for _ in range(3):
        budget.record_drafts([[]] * budget.reach(16), accepted=4, requests=16, drafting_seconds=0.0)
    assert budget.reach(16) == 16


@pytest.mark.parametrize(("catching_up", "reach"), [(0.0, 16), (0.01, 8)])
def test_where_rows_are_cheap_a_wrong_drafter_is_tried_on_few_if_catching_up_is_dear(catching_up, reach):
    budget = Budget(curve(lambda rows: 0.015 + 0.0001 * rows))
    for _ in range(60):
        budget.record_drafts([[]] * 16, accepted=0, requests=16, drafting_seconds=0.001)
    assert not budget.wants_drafts(16)
    budget.record_drafts([[]] * 16, accepted=0, requests=16, drafting_seconds=0.001 + catching_up)
    assert budget.reach(16) == reach
    budget.record_drafts([[]] * reach, accepted=1, requests=16, drafting_seconds=0.001)
    assert budget.reach(16) == 16


def test_a_drafter_that_pays_only_for_many_requests_comes_back():
    def roomy(rows):
        return 0.015 + 0.0001 * rows

    run = partial(simulate, requests=16, claimed=0.6, drafting_seconds=0, call_seconds=0.005, machine=roomy)
    budget = Budget(curve(roomy))
    assert run(budget, real=0.0) > 0.97
    run(budget, real=0.6)
    assert run(budget, real=0.6) > 0.97 * run(Budget(curve(roomy)), real=0.6) > 1.2


def test_a_rest_ends_with_the_load_that_caused_it():
    budget = Budget(curve())
    simulate(budget, requests=16, claimed=0.8, real=0.8)
    assert simulate(budget, requests=1, claimed=0.8, real=0.8, steps=30) > 2


def test_drafting_returns_when_the_drafter_gets_better():
    budget = Budget(curve())
    simulate(budget, requests=1, claimed=0.8, real=0.0)
    assert simulate(budget, requests=1, claimed=0.8, real=0.8) > 2.3


def test_a_hard_passage_starts_no_rest_that_would_outlast_it():
    budget = Budget(curve())
    simulate(budget, requests=1, claimed=0.3, real=0.3, steps=300)
    simulate(budget, requests=1, claimed=0.3, real=0.0, steps=70)
    assert sum(budget.wants_drafts(1) for _ in range(10)) == 10


def test_the_likeliest_tokens_win_across_requests():
    sure, unsure = Budget(curve()).choose([offer(0.9), offer(0.2)], 2)
    assert len(sure) >= 3
    assert not unsure


@pytest.mark.parametrize("noise", [0.02, 0.2])
@pytest.mark.parametrize("skill", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("kind", [machine, experts])
def test_with_no_probe_it_soon_finds_the_best_width_whatever_the_curve(kind, skill, noise):
    best = max(sum(skill**i for i in range(rows)) / kind(rows) * kind(1) for rows in range(1, 40))
    run = partial(simulate, Budget(CostCurve()), requests=1, claimed=skill, real=skill, machine=kind)
    assert run(steps=100, drafting_seconds=0, noise=noise) > 0.8 * best
    assert run(steps=1500, drafting_seconds=0, noise=noise) > 0.93 * best


@pytest.mark.parametrize("kind", [machine, experts])
@pytest.mark.parametrize("requests", [1, 16])
def test_with_no_probe_a_wrong_drafter_still_costs_almost_nothing(kind, requests):
    run = partial(simulate, claimed=0.9, real=0.0, drafting_seconds=0.0002, machine=kind, noise=0.05)
    assert run(Budget(CostCurve()), requests=requests, steps=2000) > 0.98


def test_dear_first_rows_are_taken_for_the_cheap_ones_behind_them_or_not_at_all():
    humped = CostCurve({1: 1, 2: 2, 20: 2.1, 21: 3})
    assert len(Budget(humped).choose([offer(0.9)], 1)[0]) > 10
    assert Budget(humped).choose([offer(0.5)], 1) == [[]]


@pytest.mark.parametrize("kind", [machine, experts])
@pytest.mark.parametrize("claimed", [0.3, 0.7, 0.95])
def test_the_floors_cut_nothing_that_would_be_chosen(kind, claimed):
    budget = Budget(curve(kind))
    [chosen] = budget.choose([offer(claimed)], 1)
    assert all(one.probability > floor for one, floor in zip(chosen, budget.floors(1), strict=False))


def test_costs_follow_the_real_passes_and_shrug_off_an_interruption():
    costs = CostCurve()
    for slowdown in (1, 3):
        for rows in [1, 5, 9] * 150:
            costs.observe(rows, slowdown * machine(rows))
        costs.observe(5, 10.0)
        for rows in (1, 5, 9):
            assert costs.seconds(rows) == pytest.approx(slowdown * machine(rows), rel=0.06)


def test_a_level_that_keeps_jumping_does_not_bend_the_curve():
    costs, generator, level, rows = CostCurve(), random.Random(0), 1, 1
    for _ in range(1000):
        level = generator.choice([1, 1.3, 2]) if generator.random() < 0.05 else level
        rows = generator.randint(1, 9) if generator.random() < 0.3 else rows
        costs.observe(rows, level * machine(rows) * generator.lognormvariate(0, 0.03))
    for rows in range(2, 10):
        assert costs.seconds(rows) / costs.seconds(1) == pytest.approx(machine(rows) / machine(1), rel=0.03)


def disturbed(slow_passes, slowdown):
    """Costs that see these passes, by number, take so many times as long."""
    costs, numbers = CostCurve(), count(1)
    observe = costs.observe
    costs.observe = lambda rows, seconds: observe(rows, seconds * slowdown ** (next(numbers) in slow_passes))
    return costs


@pytest.mark.parametrize(
    ("slow_passes", "slowdown"), [([1], 5), ([2], 2), (range(2, 9), 3), (range(1, 9), 3), (range(2, 40), 4)]
)
@pytest.mark.parametrize("kind", [machine, experts])
def test_cold_or_interrupted_passes_misprice_nothing_for_long(kind, slow_passes, slowdown):
    def later_speed(costs):
        run = partial(simulate, Budget(costs), requests=1, claimed=0.25, real=0.25, machine=kind, noise=0.03)
        run(steps=130, drafting_seconds=0.0003)
        return run(steps=300, drafting_seconds=0.0003)

    assert later_speed(disturbed(slow_passes, slowdown)) > 0.96 * later_speed(CostCurve())


class Source:
    pass


def test_each_source_rests_by_itself_and_comes_back_when_it_pays():
    budget, good, changing, generator = Budget(curve()), Source(), Source(), random.Random(0)

    def awake(gains):
        steps = dict.fromkeys(gains, 0)
        for _ in range(6000):
            resting, judged = budget.consult(list(gains))
            if judged:
                budget.record_source(judged, generator.gauss(gains[judged], 0.7), 0.002, 1)
            for source in gains:
                steps[source] += source not in resting
        return [count / 6000 for count in steps.values()]

    first, second = awake({good: 0.5, changing: 0.0})
    assert first > 0.98
    assert second < 0.1
    assert min(awake({good: 0.5, changing: 0.5})) > 0.75


def test_a_tree_that_outruns_the_known_text_is_credited_with_what_it_expects():
    nodes = [(7, ROOT, 0.8), (8, 0, 0.4), (9, 1, 0.2), (5, ROOT, 0.1)]
    tree = [DraftToken(*node, "history") for node in nodes]
    assert [expected_accepted(tree, text) for text in ([6], [7, 3], [5], [7, 8])] == [0, 1, 1, 2.5]
