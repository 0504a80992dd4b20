"""Tells a row's settings from the data that it carries along, so that no setting is dropped."""

import difflib
import logging
from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

from tokenloom.cli import reporting
from tokenloom.cli.batch import openai_requests
from tokenloom.cli.batch.rows import BadRowError, Layout, plain_name
from tokenloom.runtime.errors import FatalError, quoted

# All that version 1 of the input's rules takes from a line of JSON. From a table it takes none.
_OF_RULES_1 = {
    *("max_new_tokens", "min_new_tokens", "ignore_eos", "temperature", "top_k", "top_p", "min_p"),
    *("seed", "num_sequences", "num_beams", "length_penalty", "early_stopping", "stop", "regex"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("stop_token_ids", "json_schema", "logprobs", "prompt_logprobs", "truncate_prompt_tokens"),
    *("literal_special_tokens", "template_args", "context", "stride"),
}
# What other engines call a setting, and the nearest of ours.
_FOREIGN = {
    **dict.fromkeys(("max_length", "max_output_tokens", "max_gen_toks"), "max_new_tokens"),
    **dict.fromkeys(("num_predict", "n_predict", "max_tokens_to_sample"), "max_new_tokens"),
    **dict.fromkeys(("stop_sequence", "stop_sequences", "stop_strings", "stops"), "stop"),
    **dict.fromkeys(("num_return_sequences", "best_of"), "num_sequences"),
    **dict.fromkeys(("do_sample", "sampling_params", "generation_config"), "temperature"),
    "min_length": "min_new_tokens",
    "typical_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
}
# Beside a data set's own fields, these are as likely to be data as settings.
_EVERYDAY = {"n", "model", "priority", "fingerprint", "system", "system_prompt", "tools"}
_EVERYDAY |= {"echo", "suffix", "temp", "parameters", "options"}


class SettingNames:
    def __init__(self, settings: Collection[str], layout: Layout):
        self._settings = frozenset(settings)
        self._ignored = set(map(plain_name, layout.ignored))
        self._rules = layout.rules
        self.embeds = "prompt_name" in settings
        self._warn_once = cache(lambda text: reporting.current().log(logging.WARNING, text))

    def of_row(self, fields: Mapping[str, Any], among_data: bool) -> dict[str, Any]:
        """As they are written. Unless `among_data`, every field must be a setting."""
        settings = {
            name: value
            for name, value in fields.items()
            if value is not None and self._is_setting(name, among_data)
        }
        if not isinstance(settings.get("template_args", {}), dict):
            raise BadRowError("template_args must be an object")
        if self._rules > 1:
            openai_requests.options(settings)
        return settings

    def of_request(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a line in OpenAI's batch format."""
        if "max_tokens" not in self._settings and not self.embeds:
            raise BadRowError("a request in OpenAI's batch format cannot be run with --score")
        rest = dict(body)
        only_here = ("model", "dimensions" if self.embeds else "url")
        own = {name: rest.pop(name) for name in only_here if name in rest}
        for name in rest:
            if name not in self._settings:
                raise self._refusal(name, "is not supported")
        return self.of_row(rest, among_data=False) | own

    def of_table(self, columns: Iterable[str], source: str) -> list[str]:
        try:
            settings = [name for name in columns if self._is_setting(name, among_data=True)]
        except BadRowError as error:
            raise FatalError(f"in the header of {source}, {error}") from None
        for name in settings:
            if self._rules == 1:
                self._note_earlier_rules(name)
            else:
                self._warn_once(
                    f"the column {name!r} sets each row's {name}; if it is only data, give "
                    f"--ignore {name}"
                )
        return settings if self._rules > 1 else []

    def _is_setting(self, name: str, among_data: bool) -> bool:
        if name in self._ignored:
            return False
        if among_data and name in _EVERYDAY:
            self._warn_once(f"the field {name!r} is passed over; --ignore {name} confirms that")
            return False
        if name in self._settings and (self._rules > 1 or name in _OF_RULES_1):
            return True
        if name in _EVERYDAY and self._rules > 1:
            raise self._refusal(name, "is not a setting of a row")
        if nearest := _nearest(name, self._settings):
            if self._rules > 1:
                raise self._refusal(name, f"is not a setting, though {nearest} is")
            self._note_earlier_rules(name)
        if among_data:
            return False
        raise BadRowError(
            f"the field {quoted(name)} is not a setting of this job; correct it, or name the "
            "prompt's field with --column to have other fields passed over"
        )

    def _note_earlier_rules(self, name: str) -> None:
        self._warn_once(
            f"the field {quoted(name)} was not read as a setting when this job began, so it is not "
            "now; start the job again to change that"
        )

    @staticmethod
    def _refusal(name: str, problem: str) -> BadRowError:
        return BadRowError(
            f"the field {quoted(name)} {problem}; correct it, or pass it over with --ignore "
            f"{name[:200]}"
        )


@lru_cache(maxsize=1024)
def _nearest(name: str, settings: frozenset[str]) -> str | None:
    """The setting that a name misspells. One letter tells short words apart: speed is no seed."""
    if _FOREIGN.get(name) in settings:
        return _FOREIGN[name]
    joined = {each.replace("_", ""): each for each in sorted(settings)}
    close = difflib.get_close_matches(name[:100].replace("_", ""), joined, n=1, cutoff=0.9)
    return joined[close[0]] if close else None
