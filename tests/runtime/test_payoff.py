"""Resting threads that do not pay, on a simulated clock."""

from itertools import chain, cycle, repeat

import pytest

from spinkernels.runtime import payoff, threads


@pytest.fixture
def speedup(monkeypatch, set_threads):
    """Over a run of jobs that take these seconds alone, and in turn those on two threads.

    `cold` is what the job took when it last ran alone. Each job takes `growth` of the first longer.
    A `pause` follows every 40 jobs, and is not counted. The first runs alone take `at_first`.
    """
    now = 1000.0
    monkeypatch.setattr(payoff, "_MOST_DEBT_SECONDS", 0.002)
    monkeypatch.setattr(payoff, "_MOST_LOSSES", 64)
    monkeypatch.setattr(threads, "_payoff", payoff.Payoff())
    monkeypatch.setattr(threads, "_last_finished", 0.0)
    monkeypatch.setattr(threads, "perf_counter", lambda: now)
    set_threads(2)

    def run(alone, shared, jobs=20_000, cold=None, growth=0, pause=0, at_first=()):
        nonlocal now
        sizes = [1 + growth * number for number in range(jobs)]
        spent, turns, each_size = 0, cycle(shared), iter(sizes)
        turns_alone = chain(at_first, repeat(alone))

        def launch(_block, team):
            nonlocal now
            is_alone = team == threads._pack_team(0, 1, 64)
            now += next(each_size) * next(turns_alone if is_alone else turns)
            return True

        job = threads.LargeJob(launch, b"", 64, 8 << 20)
        if cold:
            job._alone.measured(cold)
        for number in range(1, jobs + 1):
            began = now
            assert job.run()
            spent += now - began
            now += pause * (number % 40 == 0)
        return sum(sizes) * alone / spent

    return run


def test_threads_that_keep_stalling_rest_until_the_core_is_free(speedup):
    # Without rests, this would be 0.22.
    assert speedup(100e-6, [50e-6] * 9 + [4e-3]) > 0.9
    assert speedup(100e-6, [50e-6]) > 1.8


def test_a_worker_that_takes_turns_with_the_caller_rests(speedup):
    assert speedup(20e-6, [20e-6, 20e-6, 120e-6]) > 0.9


@pytest.mark.parametrize("cold", [200e-6, 30e-3])
def test_a_job_that_was_measured_cold_still_rests(speedup, cold):
    assert speedup(20e-6, [20e-6, 20e-6, 120e-6], jobs=50_000, cold=cold) > 0.9


@pytest.mark.parametrize("cold", [None, 30e-6])
def test_threads_that_are_steadily_a_little_slower_rest(speedup, cold):
    # Without rests, this would be 0.8.
    assert speedup(20e-6, [25e-6], jobs=50_000, cold=cold) > 0.95


def test_a_job_that_always_loses_rests_whatever_others_have_saved(speedup):
    assert speedup(1e-3, [0.5e-3], jobs=100) > 1.9
    # It loses less in all than they saved. Without a rest of its own, this would be 0.8.
    assert speedup(4e-6, [5e-6], jobs=15_000) > 0.97
    assert speedup(1e-3, [0.5e-3], jobs=10) > 1.9


def test_a_small_gain_over_a_time_that_no_longer_holds_is_found_out(speedup):
    assert speedup(1e-3, [0.5e-3], jobs=100) > 1.9
    # Alone, it becomes faster than its threads are. Unnoticed, this would be 0.9.
    assert speedup(18e-6, [20e-6], jobs=40_000, at_first=[24e-6] * 4) > 0.98


def test_a_job_that_always_loses_rests_through_its_bursts(speedup):
    assert speedup(1e-3, [0.5e-3], jobs=100) > 1.9
    # A first rest is over before the next burst. With no longer ones, this would be 0.85.
    assert speedup(4e-6, [5e-6], jobs=40_000, pause=0.01) > 0.98


def test_rests_are_short_again_once_threads_have_kept_winning(speedup):
    stalls, wins = [5e-6] * 600, [2e-6] * 100_000
    once = speedup(4e-6, stalls + wins * 10, jobs=500_000)
    again = speedup(4e-6, stalls + wins + stalls[:70] + wins * 10, jobs=500_000)
    assert once > 1.1
    assert again == pytest.approx(once, rel=0.01)


def test_threads_that_save_less_than_choosing_them_costs_rest(speedup):
    # The clock leaves that cost out, so without rests this would be 1.05.
    assert speedup(4e-6, [3.8e-6], jobs=15_000) == pytest.approx(1, abs=0.005)


def test_a_resting_job_is_seldom_timed_and_gets_its_threads_back(speedup, monkeypatch):
    timings = []
    measured = payoff.TimeAlone.measured
    monkeypatch.setattr(payoff.TimeAlone, "measured", lambda *job: timings.append(measured(*job)))
    # These losses earn one rest, of 1,600 runs.
    assert speedup(4e-6, [5e-6] * 150 + [2e-6] * 100_000, jobs=100_000) > 1.95
    assert 50 < len(timings) < 100


def test_a_job_that_grows_as_a_models_token_does_keeps_most_of_its_gain(speedup):
    # Its first time alone is soon shorter than its time on two threads.
    assert speedup(1e-3, [0.55e-3], jobs=4000, growth=1e-3) > 1.75


def test_a_job_that_loses_only_now_and_then_keeps_its_threads(speedup):
    assert speedup(100e-6, [50e-6, 110e-6, 110e-6]) == pytest.approx(10 / 9, rel=1e-3)


def test_a_job_that_gains_from_a_second_cache_keeps_its_threads(speedup):
    assert speedup(100e-6, [40e-6], cold=100e-6) > 2.45
    assert speedup(10e-6, [3e-6], cold=10e-6) > 3.2


def test_a_long_job_never_runs_alone_to_be_measured(speedup):
    assert speedup(0.1, [0.04], cold=0.1) == pytest.approx(2.5)


def test_a_rare_stall_starts_no_rest(speedup):
    shared, measuring = 20_000, payoff._RUNS_TO_MEASURE
    expected = (shared + measuring) * 100 / (shared * 59.95 + measuring * 100)
    got = speedup(100e-6, [50e-6] * 999 + [10e-3], jobs=shared + measuring)
    assert got == pytest.approx(expected)


def test_one_run_on_data_in_the_caches_does_not_rest_threads_for_long(speedup):
    assert speedup(400e-6, [20e-6] + [200e-6] * 20_000) > 1.9


def test_a_long_job_keeps_its_threads_during_a_rest(speedup):
    speedup(100e-6, [50e-6, 10e-3], jobs=2)
    assert speedup(100e-6, [50e-6], jobs=10) < 1.1
    assert speedup(0.1, [0.05], jobs=2) == pytest.approx(2)
