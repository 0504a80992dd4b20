from tokenloom_gateway.admission.errors import FieldError, bad_field


def test_a_front_renames_fields_and_never_the_callers_own_text():
    error = FieldError(
        "stop[2]", "{field} clashes with {num_sequences}: {}", "{num_sequences} stop"
    )
    assert str(error) == "stop[2] clashes with num_sequences: {num_sequences} stop"
    renamed = error.in_terms_of({"stop": "end", "num_sequences": "n"})
    assert renamed == ("end", "end[2] clashes with n: {num_sequences} stop")


def test_a_field_that_is_not_renamed_keeps_its_name():
    assert bad_field("top_p", "is 2").in_terms_of({}) == ("top_p", "top_p is 2")
