"""A tiny random Whisper with 128 mels, saved as transformers saves a real one."""

import torch
import transformers

from tests.support.tiny import byte_level_tokenizer

LANGUAGES = ("en", "de", "fr")
TASKS = ("translate", "transcribe")
_CONTROLS = (
    *("endoftext", "startoftranscript", *LANGUAGES, *TASKS),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
)


def save_whisper(folder, multilingual=True, seed=0, tokenizer=None, noise=0.3, **options):
    """Returns the transformers model, which is the specification."""
    tokenizer = tokenizer or byte_level_tokenizer()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _CONTROLS])
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in _CONTROLS}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    tokens["begin_suppress_tokens"] = [7, ids["endoftext"]]
    tokens["suppress_tokens"] = [5, 11, *(ids[name] for name in _CONTROLS[1:-1])]
    sizes = {"d_model": 24, "num_mel_bins": 128, "vocab_size": tokenizer.get_vocab_size()}
    sizes |= {"encoder_layers": 2, "encoder_attention_heads": 1, "encoder_ffn_dim": 40}
    sizes |= {"decoder_layers": 3, "decoder_attention_heads": 2, "decoder_ffn_dim": 50}
    config = transformers.WhisperConfig(**sizes | tokens | {"max_target_positions": 64} | options)

    torch.manual_seed(seed)
    model = transformers.WhisperForConditionalGeneration(config)
    with torch.no_grad():  # Biases start as zeros and norms as ones, which would hide faults.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * noise
    names = {
        "lang_to_id": {f"<|{code}|>": ids[code] for code in LANGUAGES},
        "task_to_id": {task: ids[task] for task in TASKS},
    }
    model.generation_config = transformers.GenerationConfig(
        **tokens | (names if multilingual else {}),
        is_multilingual=multilingual,
        max_length=config.max_target_positions,
        max_initial_timestamp_index=50,
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
    )
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()
