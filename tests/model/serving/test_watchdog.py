from tokenloom_model.serving.watchdog import TICK_SECONDS, Watchdog


def after(watchdog, seconds):
    for _ in range(round(seconds / TICK_SECONDS)):
        watchdog.tick()
    return watchdog.hung


def test_one_long_hang_does_not_hide_the_next():
    after(watchdog := Watchdog(None), 600)
    watchdog.stepped()
    assert after(watchdog, 21)


def test_patience_grows_with_the_slowest_step_unless_it_was_set():
    for limit, hung_at_12 in ((None, False), (5, True)):
        watchdog = Watchdog(limit)
        assert (after(watchdog, 4), after(watchdog, 2)) == (False, True)
        watchdog.stepped()
        assert (watchdog.hung, after(watchdog, 12), after(watchdog, 13)) == (
            False,
            hung_at_12,
            True,
        )


def test_a_step_has_stalled_once_it_takes_far_longer_than_recent_ones():
    def stalled_after(seconds):
        after(watchdog, seconds)
        stalled = watchdog.stalled
        watchdog.stepped()
        return stalled

    watchdog = Watchdog(None, slowest=0.1)
    assert [stalled_after(seconds) for seconds in (1, 3, 4)] == [False, True, False]
    for _ in range(300):
        watchdog.stepped()
    assert stalled_after(1.25)
