from tokenloom_model.serving.pulse import TICK_SECONDS, Pulse


def after(pulse, seconds):
    for _ in range(round(seconds / TICK_SECONDS)):
        pulse.tick()
    return pulse.hung


def test_one_long_hang_does_not_hide_the_next():
    after(pulse := Pulse(None), 600)
    pulse.stepped()
    assert after(pulse, 21)


def test_patience_grows_with_the_slowest_step_unless_it_was_set():
    for limit, hung_at_12 in ((None, False), (5, True)):
        pulse = Pulse(limit)
        assert (after(pulse, 4), after(pulse, 2)) == (False, True)
        pulse.stepped()
        assert (pulse.hung, after(pulse, 12), after(pulse, 13)) == (False, hung_at_12, True)
